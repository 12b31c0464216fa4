"""The store on MySQL, MariaDB, PostgreSQL and SQLite."""
