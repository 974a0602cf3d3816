"""This package lays out the folders that are published, and uploads them to the Hub."""
