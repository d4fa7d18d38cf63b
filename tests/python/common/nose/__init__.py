"""As much of nose as MXNet's tests import. nose itself does not run on Python 3.10."""
