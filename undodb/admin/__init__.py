"""Operating undodb: its install in a database, and a throwaway server to try it on."""
