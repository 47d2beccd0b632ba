"""The server behind `undodb mcp`. Its tools are the interface: nothing here is a Python API."""
