"""How a worker tells people and their monitoring that something needs them."""
