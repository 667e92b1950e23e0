import ast
import inspect
from pathlib import Path

import pytest
from trl import GRPOTrainer, SFTTrainer

import trainers
from trainers.core import trl_internals
from trainers.core.trl_internals import DynamicBatchGRPOTrainer, PrefixSharingGRPOTrainer, PrefixSharingSFTTrainer

TRL_CLASS_BY_SUBCLASS = {
    PrefixSharingSFTTrainer: SFTTrainer,
    PrefixSharingGRPOTrainer: GRPOTrainer,
    DynamicBatchGRPOTrainer: GRPOTrainer,
}
METHODS = [
    pytest.param(method, trl_class, id=method.__qualname__)
    for subclass, trl_class in TRL_CLASS_BY_SUBCLASS.items()
    for method in vars(subclass).values()
    if inspect.isfunction(method) and not method.__name__.startswith("__")
]


def list_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


@pytest.mark.parametrize(("method", "trl_class"), METHODS)
def test_override_has_the_installed_signature_and_new_method_hides_nothing(method, trl_class):
    if getattr(method, "__override__", False):
        assert list_parameters(method) == list_parameters(getattr(trl_class, method.__name__))
    else:
        assert not hasattr(trl_class, method.__name__)


def test_no_other_module_uses_a_private_method_of_a_trl_trainer():
    private_names = {
        name for name in (*dir(SFTTrainer), *dir(GRPOTrainer)) if name.startswith("_") and not name.startswith("__")
    }
    private_names |= {"_metrics", "_total_train_tokens"}  # These are instance attributes.
    for path in set(Path(trainers.__file__).parent.rglob("*.py")) - {Path(trl_internals.__file__)}:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        used_names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        used_names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        assert not used_names & private_names, path
