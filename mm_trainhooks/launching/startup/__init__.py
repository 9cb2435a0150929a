"""The folder that `run` puts on PYTHONPATH, so it holds nothing but `sitecustomize.py`."""
