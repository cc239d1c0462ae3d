"""Tables: text files and Parquet through Arrow, and the choice of their feature columns."""
