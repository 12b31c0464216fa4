"""Reads the source of one wrapper, to learn how it passes a call on to the function inside it.

This understands a plain call, such as ``function(extra, *args, **kwargs)``, and reports anything else as unknown.
"""

import ast
import contextlib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

ANY_KEYWORD = "*"

_ADAPTERS = ("async_to_sync", "sync_to_async")
"""These take a function, and return one that takes the same arguments."""


class Route(NamedTuple):
    """Where a wrapper puts the positional arguments that it is given."""

    places: tuple[int | str, ...] = ()
    """The position or the keyword to which each of its named parameters goes."""
    rest_at: int = 0
    """How many arguments it passes before its ``*args``."""


class Passing(NamedTuple):
    """What one wrapper does to a call."""

    route: Route | None = Route()
    """None if that is unknown."""
    keywords: frozenset[str] = frozenset()
    """Those that it may fill in, which can include `ANY_KEYWORD`."""
    may_move_first: bool = False
    """Whether it may keep the first argument for itself, or pass it on in another place."""
    returns_result: bool = True
    """Whether it is sure to return what the inner function does."""


class WrapperSource:
    """The source of a wrapper. Its first `skipped` parameters are for ``self``, and not for anything that was sent."""

    def __init__(self, function: Any, skipped: int) -> None:
        self.closure = _closure(function)
        definition = _definition(function)
        self._nodes = [node for line in definition.body for node in ast.walk(line)] if definition else []
        variables = (node for node in self._nodes if isinstance(node, ast.Name))
        self._assigned = {node.id for node in variables if isinstance(node.ctx, ast.Store)}
        parameters = definition.args if definition else ast.arguments([], [], None, [], [], None, [])
        names = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        self.selves, self._own = names[:skipped], names[skipped:]
        self._rest = parameters.vararg.arg if parameters.vararg else None
        self._rest_by_keyword = parameters.kwarg.arg if parameters.kwarg else None

    def uses(self, attribute: str) -> bool:
        return any(isinstance(node, ast.Attribute) and node.attr == attribute for node in self._nodes)

    def passing(self, is_inner: Callable[[str], bool], task: str | None) -> Passing:
        """Judge the wrapper by its calls of the inner function. `task` is its parameter for the task, if it has one."""
        calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        direct = [call for call in calls if is_inner(ast.unparse(_unadapted(call.func)))]
        # Another function may call it, as in ``executor.submit(function, *args)``.
        inner_calls = direct or [
            ast.Call(part, call.args[index + 1 :], call.keywords)
            for call in calls
            for index, part in enumerate(call.args)
            if is_inner(ast.unparse(part))
        ]
        routes = {self._route(call, task) for call in inner_calls}
        route = routes.pop() if len(routes) == 1 and self._rest not in self._assigned else None
        if route and not direct and route.rest_at != len(route.places):
            # The extra argument may be meant for that other function.
            route = None
        if route:
            may_move_first = route.places[:1] not in [(), (0,)]
        else:
            may_move_first = bool(self._own) or any(map(self._takes_from_rest, self._nodes))
        return Passing(route, frozenset(self._keywords(inner_calls)), may_move_first, self._returns_one_of(direct))

    def _returns_one_of(self, calls: list[ast.Call]) -> bool:
        kept = [node.targets[0] for node in self._nodes if isinstance(node, ast.Assign) and node.value in calls]
        results = {ast.unparse(each) for each in (*calls, *kept)}
        returned = (node.value for node in self._nodes if isinstance(node, ast.Return) and node.value)
        return any(ast.unparse(each) in results for each in returned)

    def _route(self, call: ast.Call, task: str | None) -> Route | None:
        passed = list(call.args)
        if task and not ast.unparse(_unadapted(call.func)).startswith(("super(", f"{task}.")):
            # The inner function is not bound, so one of the arguments is the task.
            if not (found := _positions_of(task, passed)):
                return None
            del passed[found[0]]
        spelled = [ast.unparse(argument) for argument in passed]
        if self._rest:
            if f"*{self._rest}" not in spelled:
                return None
            passed = passed[: spelled.index(f"*{self._rest}")]
        if any(isinstance(argument, ast.Starred) for argument in passed):
            return None
        places: list[int | str] = []
        for index, name in enumerate(self._own):
            found = _positions_of(name, passed)
            keywords = [each.arg for each in call.keywords if each.arg and _positions_of(name, [each.value])]
            if len(found) == 1:
                places.append(found[0])
            elif len(passed) == len(self._own):
                # As many go on as came in, so this one has been converted where it stands.
                places.append(index)
            elif not found and not self._rest and len(keywords) == 1:
                places.append(keywords[0])
            else:
                return None
        return Route(tuple(places), len(passed))

    def _takes_from_rest(self, node: ast.AST) -> bool:
        """Whether this is like ``args[1:]``, ``first, *others = args``, ``del args[0]`` or ``args.pop(0)``."""
        match node:
            case ast.Subscript(_, ast.Constant(0), ast.Del()) | ast.Call(ast.Attribute(_, "pop"), [ast.Constant(0)]):
                return True
            case ast.Subscript(_, ast.Constant(0)):
                return False
            case ast.Subscript(ast.Name(name)) | ast.Assign([ast.Tuple()], ast.Name(name)):
                return name == self._rest
        return False

    def _keywords(self, calls: list[ast.Call]) -> Iterator[str]:
        """Yield those that the calls name, and those that are put into the dicts that they unpack."""
        keywords = [each for call in calls for each in call.keywords]
        unpacked = {name for each in keywords if not each.arg for name in _names_in(each.value)}
        unpacked |= {self._rest_by_keyword} if self._rest_by_keyword else set()
        # What a local variable holds is found below, where it is set.
        keywords = [each for each in keywords if each.arg or ast.unparse(each.value) not in self._assigned]
        yield from (name for name in self._keys_given(keywords) if name not in self._own)
        for node in self._nodes:
            match node:
                case ast.Subscript(ast.Name(name), key, ast.Store()) if name in unpacked:
                    yield self._key(key)
                case ast.Call(ast.Attribute(ast.Name(name), "setdefault"), [key, *_]) if name in unpacked:
                    yield self._key(key)
                case ast.Call(ast.Attribute(ast.Name(name), "update"), others, given) if name in unpacked:
                    yield from self._keys_given([*(ast.keyword(None, other) for other in others), *given])
                case ast.Assign([ast.Name(name)], other) | ast.AugAssign(ast.Name(name), _, other) if name in unpacked:
                    yield from self._keys_of(other)

    def _keys_given(self, keywords: list[ast.keyword]) -> Iterator[str]:
        for each in keywords:
            yield from [each.arg] if each.arg else self._keys_of(each.value)

    def _keys_of(self, mapping: ast.expr) -> Iterator[str]:
        """Yield the keys of a dict, other than those that were sent."""
        match mapping:
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    yield from [self._key(key)] if key else self._keys_of(value)
            case ast.Name(name) if isinstance(self.closure.get(name), dict):
                yield from self.closure[name]
            case _ if self._rest_by_keyword not in _names_in(mapping):
                yield ANY_KEYWORD
            case ast.Call(ast.Name("dict"), _, keywords):
                yield from self._keys_given(keywords)
            case ast.BinOp(left, _, right):
                yield from (*self._keys_of(left), *self._keys_of(right))

    def _key(self, key: ast.expr) -> str:
        match key:
            case ast.Constant(str(name)):
                return name
            case ast.Name(name) if name in self.closure:
                return str(self.closure[name])
        return ANY_KEYWORD


def _unadapted(function: ast.expr) -> ast.expr:
    match function:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), [adapted]) if name in _ADAPTERS:
            return adapted
    return function


def _positions_of(name: str, arguments: list[ast.expr]) -> list[int]:
    """Find the arguments that are this variable or, if none is, those that are computed from it."""
    exact = [index for index, argument in enumerate(arguments) if ast.unparse(argument) == name]
    return exact or [index for index, argument in enumerate(arguments) if name in _names_in(argument)]


def _names_in(expression: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}


def _closure(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # The decorator may never have set this variable.
        with contextlib.suppress(ValueError):
            values[name] = cell.cell_contents
    return values


def _definition(function: Any) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    try:
        # Not the function itself, for which ``inspect`` would give the source of what it wraps.
        source = inspect.getsource(function.__code__)
        # Its indentation cannot be removed if a comment or a string has less, so it is given a block to stand in.
        module = ast.parse(f"if True:\n{textwrap.indent(source, ' ')}")
    except (OSError, SyntaxError):
        return None
    match module.body:
        # If a deploy has replaced the file, another function may be on that line.
        case [ast.If(_, [ast.FunctionDef(name) | ast.AsyncFunctionDef(name) as definition])]:
            return definition if name == function.__code__.co_name else None
    return None
