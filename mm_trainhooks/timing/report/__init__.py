"""Turns a work dir's timing files into a verdict, a summary and a page."""
