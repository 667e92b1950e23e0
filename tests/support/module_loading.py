import importlib.util


def import_script(path):
    """Execute the file `path` as a module that is not `__main__`, and return that module."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
