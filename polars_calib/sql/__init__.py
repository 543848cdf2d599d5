"""A fit as one SELECT, in the SQL that DuckDB, PostgreSQL and SQLite share."""
