"""Families over label sequences, whose A is a dynamic program."""
