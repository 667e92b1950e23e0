from tests.support.user_code import isolate_paths  # noqa: F401
