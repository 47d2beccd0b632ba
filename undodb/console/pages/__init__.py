"""One module for each part of the console. A page is a function from a Visit to a response."""
