"""Giving a table's columns the names of --rename."""

from dataclasses import replace

from shardwin.errors import listing
from shardwin.ingest.options import Options
from shardwin.ingest.sources.table import SourceError, SourceTable, position_in


def rename_columns(table: SourceTable, options: Options) -> None:
    """Rename columns by their names, their arrays' keys or their positions. All change at once, so two may swap."""
    pairs = options.pairs("rename")
    count = sum(not column.implied for column in table.columns)
    taken = {name for column in table.columns for name in (column.name, column.key)}
    by_position = {position_in(old, count): old for old in pairs if old not in taken}
    before = table.columns
    table.columns = list(before)
    for index, column in enumerate(before):
        if old := options.old_name_for(column.name) or by_position.get(index):
            key = pairs[old] if column.key == column.name else column.key
            table.columns[index] = replace(column, name=pairs[old], key=key)
        elif column.key and (old := options.old_name_for(column.key)):
            is_numbered = column.name.startswith(f"{column.key}.")
            name = pairs[old] + column.name.removeprefix(column.key) if is_numbered else column.name
            table.columns[index] = replace(column, name=name, key=pairs[old])
        table.renamed.update(filter(None, [old]))
    table.misfits = [replace(misfit, key=options.renamed(misfit.key)) for misfit in table.misfits]
    for new in set(pairs.values()):
        olds = [old.name for old, column in zip(before, table.columns, strict=True) if column.name == new]
        if len(set(olds)) > 1:
            raise SourceError(
                f"after --rename, its columns {listing(olds)} are all called {new!r}. Give all but one of them "
                "another name there, or rename by position, as in --rename 0=NEW."
            )
