"""CSV and Parquet, through DuckDB."""
