"""How many layout transforms remain, and what the layout passes cost."""
