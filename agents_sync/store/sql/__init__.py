"""The tables and queries that the SQL stores share."""
