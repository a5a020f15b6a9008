"""The primitives that every algorithm is written against, and their implementations."""
