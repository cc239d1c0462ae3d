"""CSV and Parquet, through Arrow. DuckDB serves for exports and ids."""
