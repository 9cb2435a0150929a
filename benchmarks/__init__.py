"""Each module here measures us beside our peers in one run, and prints a table from `main()`."""
