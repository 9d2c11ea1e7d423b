"""Saves a frame in the format that a file's name asks for."""


def save(table, path, index=False):
    if path.suffix == ".jsonl":
        (table.reset_index() if index else table).to_json(
            path, orient="records", lines=True, date_format="iso"
        )
    else:
        writers = {".csv": table.to_csv, ".parquet": table.to_parquet, ".xlsx": table.to_excel}
        writers[path.suffix](path, index=index)
    return path
