"""Deciding where each tensor lives. Everything here takes plain data and never imports TVM."""
