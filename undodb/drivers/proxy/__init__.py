"""The gate behind the Postgres protocol, for a client in any language. Start at `server.py`.

Each client gets a thread and a connection of its own to the database. No message of a client is passed on
as it is: its statements reach the server only as commands of the gate.
"""
