"""The rule check refuses each change of meaning, and says what it found."""

import ast
import copy
import random
import sys
from textwrap import indent

import pytest
import torch
import torch.fx
from torch import nn

from fastdrop.conversion import chain
from fastdrop.conversion._proof import Mismatch, prove

PRELUDE = """
COUNT, SEEN, TABLE = 0, [], {}
def helper(x): return x
helper.calls = 0
def counter():
    count = 0
    def bump():
        nonlocal count
        count += 1
    return bump
bump = counter()
"""


def define(*bodies, arguments="self, x, y"):
    """Functions of one file. A body's lines are parted by newlines or by " | "."""
    scope = {"chain": chain, "torch": torch, "__name__": __name__}
    exec(PRELUDE, scope)
    for body in bodies:
        exec(f"def f({arguments}):\n" + indent(body.replace(" | ", "\n"), " "), scope)
        yield scope["f"]


def refusal(forward, rule, **members):
    try:
        prove(type("Block", (nn.Module,), {"forward": forward, **members}), rule)
    except Mismatch as mismatch:
        return str(mismatch)


# A forward, a wrong rule for it, and what the message says.
WRONG = {
    "order of an in-place call": (
        "a = self.act(x) | b = self.f(x) | return a + b",
        "b = self.f(x) | a = self.act(x) | return a + b",
        "its forward calls self.act(x) where the rule calls self.f(x)",
    ),
    "one draw for two": (
        "return self.drop(x) - self.drop(x)",
        "a = self.drop(x) | self.drop(x) | return a - a",
        "its forward returns self.drop(x) - self.drop(x)#2 where the rule returns self.drop(x) - self.drop(x)",
    ),
    "read before a write": (
        "a = x * 2 | self.act(x) | return a",
        "self.act(x) | return x * 2",
        "its forward reads x * 2 at the start, and the rule after self.act(x)",
    ),
    "write through a view": ("a = x + 1 | x[0] = 0 | return a", "x[0] = 0 | return x + 1", "after x[0] = 0"),
    "shape before a write": ("n = x.dim() | x.squeeze_() | return n", "x.squeeze_() | return x.dim()", "x.dim()"),
    "state of a child": (
        "self.f(x) | return self.f.loss",
        "loss = self.f.loss | self.f(x) | return loss",
        "its forward reads self.f.loss after self.f(x), and the rule at the start",
    ),
    "attribute before an assignment": ("a = self.a | self.a = x | return a", "self.a = x | return self.a", "self.a"),
    "copy for an alias": (
        "a = x + y | b = x + y | a.relu_() | return b",
        "a = b = x + y | a.relu_() | return b",
        "x + y",
    ),
    "one tensor for two": ("return x + y, x + y", "a = x + y | return a, a", "reuses a value"),
    "one list for two": ("return [], []", "a = [] | return a, a", "reuses a value"),
    "test of a written copy": (
        "a, b = x + y, x + y | a.relu_() | return x if a > 0 else y",
        "a, b = x + y, x + y | a.relu_() | return x if b > 0 else y",
        "its forward returns",
    ),
    "in-place operator": ("x += y | return x", "return x + y", "its forward runs x += y where the rule returns x + y"),
    "call in a condition": ("if self.act(x).any(): pass | return x", "return x", "calls self.act(x)"),
    "call in the rule's condition": ("return x", "if self.drop(x).any(): pass | return x", "calls self.drop(x)"),
    "one test for two": (
        "a = 1 if self.flag else 0 | self.flag.logical_not_() | return a + (2 if self.flag else 0)",
        "a = 3 if self.flag else 0 | self.flag.logical_not_() | return a",
        "when self.flag is true",
    ),
    "call before declining": (
        "return self.drop(x)",
        "a = self.drop(x) | return NotImplemented if self.off else a",
        "the rule calls self.drop(x) before it returns NotImplemented, when self.off is true",
    ),
    "sum of sequences": ("return x.shape + y.shape", "return y.shape + x.shape", "x.shape + y.shape"),
    "product's strides": ("return x * y", "return y * x", "returns x * y where the rule returns y * x"),
    "None from a call": ("a = self.f(x) | return y if a is None else a", "return self.f(x)", "when self.f(x) is None"),
    "None in a child": ("return x if self.f.bias is None else y", "self.f.bias | return y", "self.f.bias is None"),
    "None as a value": ("a = self.a is None | return x if a else y", "self.a | return y", "self.a is None"),
    "None as a pattern": ("match self.a: |  case None: return x | return y", "self.a | return y", "self.a is None"),
    "generator": ("return x if any(a for a in (x, y)) else y", "return y", "when y is true"),
    "two Nones": ("return x if self.a is None and self.b is None else y", "self.a, self.b | return y", "self.b is"),
    "default of getattr": ("return getattr(self, 'a', 1)", "return getattr(self, 'a', 2)", "returns 1 where"),
    "four dimensions": ("return x if len(x.shape) == 4 else y", "return y", "x.shape has 4 items"),
    "five dimensions": ("return x if len(x.shape) == 5 else y", "return y", "len(x.shape) == 5 is true"),
    "class name": ("return x if x.__class__.__name__ == 'A' else y", "return y", "x.__class__.__name__ == 'A'"),
    "other error": ("if self.a: raise KeyError | return x", "if self.a: raise OSError | return x", "raises KeyError"),
    "other keyword": ("return self.f(a=x, b=y)", "return self.f(a=y, b=x)", "self.f(a=x, b=y) where"),
    "other arguments": ("return self.f(x, y)", "return self.f((x, y))", "self.f(x, y) where"),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_rule(name):
    forward, rule, message = WRONG[name]
    assert message in refusal(*define(forward, rule))
    assert refusal(*define(forward, forward)) is None


UNSEEN = {
    "global COUNT | COUNT += 1": "writes to the global COUNT",
    "bump()": "writes to the enclosed variable count",
    "SEEN.append(x)": "writes to the list SEEN",
    "helper.calls += 1": "writes to helper.calls",
    "torch.flag = 1": "writes to torch.flag",
    "globals()['COUNT'] = 1": "uses globals()",
    "import os": "imports os",
    "if 'cuda' in str(x.device): return y": "turns x.device into text",
    "if repr(x.dtype) == 'torch.float16': return y": "turns x.dtype into text",
    "if '%s' % x.dtype == 'torch.float16': return y": "turns x.dtype into text",
    "if f'{x.dtype}' == 'torch.float16': return y": "turns x.dtype into text",
    "name = f'is {x.dtype}' | if name.endswith('16'): return y": "uses name, whose content is not known",
    "if hash(x) % 2: return y": None,
    "if x.dtype in {torch.float16}: return y": "unhashable",
    "if x is y: return -y": "compares objects with `is`",
    "if x.a is True: return y": "compares objects with `is`",
    "if x is (y if self.a else None): return -y": "tests for None",
    "match x.a: |  case True: return y": "compares objects with `is`",
    "if type(x.a) is tuple: return y": "compares objects with `is`",
    "if all(a is None for a in (x, y)): return y": "tests for None",
    "if [a for a in (x, y) if a is None]: return y": "tests for None",
    "with x.a: return y": "`with`",
    "if id(x) == id(y): return -y": "uses id()",
    "if x.f() is None: return y": "tests for None",
    "for a in (x.a, x.b): x = y if a is None else x": "tests for None",
    "try: x.a | except AttributeError: return y": "`try`",
    "match x: |  case [a]: return a": "matches a pattern",
    "out = [] | self.f(out) | if out: return y": "uses out",
    "self.f(lambda: x.relu_())": "passes on <lambda>",
    "if self.a: x = int(x)": "fails on symbols",
    "if self.a: a, b, c, d, e = x": "fails on symbols",
}


@pytest.mark.parametrize("lines", UNSEEN)
def test_what_symbols_cannot_see_is_refused(lines):
    forward, twin, plain = define(*[f"{lines} | return x"] * 2, "return x")
    assert refusal(forward, plain).startswith("its forward ")
    assert UNSEEN[lines] is None or UNSEEN[lines] in refusal(forward, twin)
    scope = forward.__globals__
    assert (scope["COUNT"], scope["SEEN"], scope["helper"].calls) == (0, [], 0) and not hasattr(torch, "flag")


def test_outside_objects_are_not_written_to():
    forward, rule = define("TABLE['x'] = x | log.append(x) | return x", "return x", arguments="self, x, log=[]")
    assert "runs TABLE['x'] = x" in refusal(forward, rule)
    forward, rule = define("log.append(x) | return x", "log.append(x) | return x", arguments="self, x, log=[]")
    assert "writes to the list" in refusal(forward, rule)
    assert forward.__globals__["TABLE"] == {} and forward.__defaults__ == ([],)


def test_property_that_draws():
    forward, rule = define("return self.noise - self.noise", "a = self.noise | return a - a")
    assert "calls torch.rand(3)" in refusal(forward, rule, noise=property(lambda self: torch.rand(3)))


def test_optional_argument_given_as_none():
    forward, rule = define("return x if y is None else x + y", "return x + y", arguments="self, x, y=0")
    assert refusal(forward, rule).endswith("when y is None")


def test_keywords_picked_out_by_a_pattern():
    picks, passes = "kw = {k: v for k, v in kw.items() if k[0] != '_'} | ", "return self.f(x, **kw)"
    assert "uses k," in refusal(*define(picks + passes, passes, arguments="self, x, **kw"))


def test_wrapper_that_tells_how_arguments_came():
    def wrapper(self, *args, **kwargs):
        return -forward(self, *args, **kwargs) if args else forward(self, **kwargs)

    (forward,) = define("return x")
    wrapper.__wrapped__ = forward
    assert refusal(wrapper, forward).endswith("when arguments are passed by position")


@pytest.mark.parametrize(
    ("forward", "rule"),
    [
        ("return self.drop(self.f(x)) + y", "return chain(x, self.f, self.drop, residual=y)"),
        ("return self.act(self.f(self.act(x)))", "return chain(x, self.act, self.f, self.act)"),
        ("return self.mlp.drop(self.mlp.f(x))", "return chain(x, self.mlp.f, self.mlp.drop)"),
        ("return self.net[1](self.net[0](x))", "return chain(x, self.net[0], self.net[1])"),
        ("a = self.f(x) | return a * self.scale", "scale = self.scale | return self.f(x) * scale"),
        ("dtype = x.dtype | return self.f(x).to(dtype=dtype)", "return self.f(x).to(x.dtype)"),
        ("return 2 * x if x.dim() != 3 else y", "return y if 3 == x.dim() else x * 2"),
        ("return self.f(x)", "return NotImplemented if x.size(-1) % 8 else self.f(x)"),
        ("if not self.training: |  return x is y | return x", "return x"),
        ("return tuple(self.f(a) for a in (x, y))", "return self.f(x), self.f(y)"),
        ("return list(self.f(a) for a in (x, y))", "return [self.f(x), self.f(y)]"),
        ("return x if all(a for a in (x, y)) else y", "return x if x and y else y"),
        ("return x if len(set(a for a in (1, 1))) == 1 else y", "return x"),
    ],
)
def test_right_rule(forward, rule):
    tracer = sys.gettrace()
    assert refusal(*define(forward, rule)) is None
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("default", ["", ", None"])
def test_keyword_that_is_got_and_tested_for_none(default):
    body = f"return y if kw.get('scale'{default}) is None else x"
    assert refusal(*define(body, "return y", arguments="self, x, y, **kw")) is None
    assert "returns y where" in refusal(*define(body, "return x", arguments="self, x, y, **kw"))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotation_that_only_a_type_checker_can_resolve():
    assert refusal(*define("return self.f(x)", "return chain(x, self.f)", arguments="self, x: Unimported")) is None


@pytest.mark.skipif(sys.version_info < (3, 15), reason="has no lazy imports")
def test_lazy_import():
    scope = {}
    exec("lazy from torch import relu\ndef forward(self, x): return relu(x)", scope)
    assert refusal(scope["forward"], lambda self, x: torch.relu(x)) is None
    assert "calls relu(x) where" in refusal(scope["forward"], lambda self, x: torch.tanh(x))


def test_covers():
    forward, rule = define(*["return self.f(x, y, z, **kw)"] * 2, arguments="self, x, y, z=1, **kw")
    proof, t = prove(type("Block", (), {"forward": forward}), rule), torch.ones(1)
    proxy = torch.fx.Proxy(torch.fx.Graph().placeholder("x"))
    covered = [((t, t), {}), ((t, t, None), {}), ((t,), {"y": t, "z": None}), ((), {"x": t, "y": t, "other": 1})]
    others = [((t, None), {}), ((proxy, t), {}), ((t,), {}), ((t,), {"y": None}), ((t,) * 4, {}), ((t, t), {"kw": 1})]
    assert all(proof.covers(*call) for call in covered) and not any(proof.covers(*call) for call in others)


@pytest.mark.parametrize("passes_on", ["", ", **kw"])
def test_proof_is_consulted_inside_a_compiled_graph(passes_on):
    forward, rule = define("return self.g(x) + self.p", "return x + self.q", arguments=f"self, x, y, z=1{passes_on}")
    members = {"forward": forward, "g": lambda self, x: x, "p": property(lambda self: self.q)}
    cls = type("Block", (nn.Module,), members)
    proof, module = prove(cls, rule), cls()

    @torch.compile(fullgraph=True, backend="eager")
    def consult(x):
        calls = ((x, x), {}), ((x,), {"y": x, "z": 2}), ((x, None), {}), ((x, x), {"kw": 1})
        return x + 1, [proof.covers(*call) for call in calls], proof.replaced_method(cls, module)

    assert consult(torch.ones(1))[1:] == ([True, True, False, False], None)
    cls.p = property(lambda self: 0)
    assert proof.replaced_method(cls, module) == "p"
    cls.g = lambda self, x: -x
    assert consult(torch.ones(1))[2] == "g"


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.f, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.act, self.drop = nn.LeakyReLU(0.3, inplace=True), nn.Dropout(0.5)
        for layer in (self.f, self.act, self.drop):
            layer.running_mean = torch.randn(4)  # the check does not ask whether an attribute exists
        for layer in (self.f, self.drop):  # a hooked layer is not fused, so `chain` draws what the forward does
            layer.register_forward_hook(lambda *_: None)


VARIABLES, LAYERS = "xyab", ("f", "norm", "act", "drop")
# Each is a line of a forward, and then of its rule if that differs.
STATEMENTS = [
    ("{0} = self.{f}({1})",),
    ("{0} = self.act({1})",),
    ("{0} = self.{g}(self.{f}({1}))", "{0} = chain({1}, self.{f}, self.{g})"),
    ("{0} = self.drop(self.{f}({1})) + {2}", "{0} = chain({1}, self.{f}, self.drop, residual={2})"),
    ("{0} = self.drop({1}) - self.drop({1})",),
    ("{0} = {1} * 2 - {2}",),
    ("{0} = {1} + {2}",),
    ("{0} = {1}[:]",),
    ("{0} = {1} + self.norm.running_mean",),
    ("{0} = torch.stack(({1}, {2}))[0]",),
    ("{0} += {1}",),
    ("{0}[0] = {1}[1]",),
    ("{0}.mul_(-2)",),
    ("{0} = {1} if self.{f}({2}).sum() > 0 else {2}",),
]


def program(rng):
    """The lines of a random forward, and of a right rule for it."""
    lines = [("a, b = x + y, x + y",) * 2]
    for forms in rng.choices(STATEMENTS, k=4):
        names, layers = rng.choices(VARIABLES, k=3), {"f": rng.choice(LAYERS), "g": rng.choice(LAYERS)}
        lines.append([form.format(*names, **layers) for form in (forms[0], forms[-1])])
    return ["\n".join([*body, "return x, y, a, b"]) for body in zip(*lines, strict=True)]


def mutate(body, rng):
    tree = ast.parse(body)
    lines, at = tree.body, rng.randrange(1, len(tree.body) - 2)
    node = rng.choice([node for line in lines for node in ast.walk(line) if isinstance(node, ast.expr)])
    match rng.randrange(8), node:
        case 0 | 1, _:
            lines[at : at + 2] = lines[at + 1], lines[at]
        case 2, _:
            lines[at : at + 1] = [lines[at]] * rng.choice([0, 2])
        case 3, _:  # a call that only a condition sees
            lines.insert(at, ast.parse(f"if self.{rng.choice(LAYERS)}({rng.choice(VARIABLES)}).any(): pass"))
        case 4, ast.BinOp() | ast.Call() | ast.Subscript():  # evaluated early, and once for all its copies
            text, rest = ast.unparse(node), "\n".join(map(ast.unparse, lines[1:]))
            return f"{ast.unparse(lines[0])}\nc = {text}\n{rest.replace(text, 'c')}"
        case 5, ast.BinOp():
            lines[0] = ast.parse("a = b = x + y")
        case _, ast.BinOp():
            node.left, node.right = node.right, node.left
        case _, ast.Name(id=name) if name in VARIABLES:
            node.id = rng.choice(VARIABLES)
        case _, ast.Attribute(attr=name) if name in LAYERS:
            node.attr = rng.choice(LAYERS)
        case _:
            return mutate(body, rng)
    return ast.unparse(tree)


@torch.no_grad()
def behaviour(function, layers, state):
    """All that a caller can see: values, what shares memory, the inputs, the module's state and the generator."""
    layers.load_state_dict(state)
    torch.default_generator.manual_seed(0)
    inputs = torch.randn(6, 4), torch.randn(6, 4)
    try:
        tensors = [*function(layers, *inputs), *inputs, *layers.buffers(), torch.rand(1)]
    except (RuntimeError, NameError, TypeError, IndexError, ValueError) as error:
        return type(error)
    memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [tensor.tolist() for tensor in tensors], list(map(memory.index, memory))


@pytest.fixture
def _one_thread():
    """BatchNorm would keep every core spinning for these few numbers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("_one_thread")
@pytest.mark.parametrize("seed", range(3))
def test_each_mutation_that_changes_the_meaning_is_refused(seed):
    rng, layers, changed, accepted = random.Random(seed), Layers(), 0, 0
    state = copy.deepcopy(layers.state_dict())
    for _ in range(20):
        source, right = program(rng)
        forward, rule = define(source, right)
        expected = behaviour(forward, layers, state)
        assert behaviour(rule, layers, state) == expected and refusal(forward, rule) is None, right
        for mutant in [mutate(right, rng) for _ in range(12)]:
            (rule,) = define(mutant)
            differs, message = behaviour(rule, layers, state) != expected, refusal(forward, rule)
            assert message or not differs, f"{source}\n\nwas given the rule\n\n{mutant}"
            changed, accepted = changed + differs, accepted + (message is None)
    assert changed > 100 and accepted > 10
