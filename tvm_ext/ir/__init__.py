"""The one reading of Relay: graphs, operators, attributes, layouts and index maps."""
