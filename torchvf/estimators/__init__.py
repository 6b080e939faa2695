"""The fields that users fit."""
