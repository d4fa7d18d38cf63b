import functools
import unittest

import pytest

assert_raises = unittest.TestCase().assertRaises
ok_ = unittest.TestCase().assertTrue
make_decorator = functools.wraps


def raises(*exceptions):
    """The test passes only if it raises one of these."""

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **kwargs):
            with pytest.raises(exceptions):
                test(*args, **kwargs)

        return run

    return decorate
