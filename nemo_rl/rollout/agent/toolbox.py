"""The user's tools and environment class, in the forms that TRL takes."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from nemo_rl.data.drafts import Interaction
from nemo_rl.errors import UserError
from nemo_rl.rollout.settings import RolloutSettings
from nemo_rl.settings import listed, locate

RESET, REWARD, USER = "reset", "get_reward", "get_user_message"  # the methods of an environment that are not tools


class Toolbox:
    def __init__(self, settings: RolloutSettings) -> None:
        named = (locate(x, "rollout.tools", several=True) if isinstance(x, str) else x for x in settings.tools)
        functions = [function for found in named for function in listed(found)]
        given = settings.environment
        self.factory: Any = locate(given, "rollout.environment") if isinstance(given, str) else given
        self._kind = self._environment_class()
        self._members = dict(inspect.getmembers(self._kind, inspect.isfunction)) if self._kind else {}
        if self._kind and RESET not in self._members:
            raise UserError(f"rollout.environment: {self._kind.__name__} needs a method reset(self, **row)")
        methods = {name: x for name, x in self._members.items() if name[0] != "_" and name not in (RESET, REWARD, USER)}
        self.schemas = [_schema(function) for function in [*functions, *methods.values()]]
        self.names: list[str] = [schema["function"]["name"] for schema in self.schemas]
        if repeated := [name for name in self.names if self.names.count(name) > 1]:
            raise UserError(f"two tools are named {repeated[0]}. Rename one.")
        self.functions, self.methods = dict(zip(self.names, functions, strict=False)), set(methods)

    def _environment_class(self) -> type | None:
        if self.factory is None or isinstance(self.factory, type):
            return self.factory
        try:
            return type(self.factory())
        except Exception as error:
            raise UserError(f"rollout.environment raised {type(error).__name__}: {error}") from error

    def __bool__(self) -> bool:
        return bool(self.functions or self.factory)

    @property
    def interaction(self) -> Interaction | None:
        return Interaction(self.schemas, bool(self.factory)) if self else None

    @property
    def has_user(self) -> bool:
        return USER in self._members

    @property
    def reward_function(self) -> Callable[..., Any] | None:
        """The environments' own reward, under the name of their class."""
        if not (self._kind and REWARD in self._members):
            return None

        def plain(environments: list[Any]) -> list[Any]:
            return [environment.get_reward() for environment in environments]

        async def awaited(environments: list[Any]) -> list[Any]:
            return await asyncio.gather(*plain(environments))

        function: Any = awaited if inspect.iscoroutinefunction(self._members[REWARD]) else plain
        function.__name__ = self._kind.__name__
        return function


def _schema(function: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        name = getattr(function, "__qualname__", repr(function))
        raise UserError(f"the tool {name} needs type hints and a Google-style docstring: {error}") from error
