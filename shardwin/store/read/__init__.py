"""Reading a store's rows: the kinds of part, the extent table, and the call that fetches, checks and copies rows."""
