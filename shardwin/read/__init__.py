"""Reading the rows that an order needs into the buffer."""
