"""From a record to the text that will be tokenized: its columns are read, and its chats rendered."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nemo_rl.data import formats, messages
from nemo_rl.data.encoder import ChatEncoder, Parts, UnusableRow
from nemo_rl.data.formats import Conversation, Values
from nemo_rl.data.messages import REASONING_FIELDS, Chat
from nemo_rl.data.settings import DataSettings
from nemo_rl.data.turns import check_context, trained_turns
from nemo_rl.errors import UserError

Answers = Literal["plain", "scored", "labelled", "paired", "ranked"]
"""What an algorithm learns from. `ranked` is `paired` with all that the template puts after an answer."""

_ONE = "text, messages, or prompt and completion"
_COLUMNS = {"plain": _ONE, "scored": f"reward with {_ONE}", "labelled": f"label with {_ONE}"}
_OUR_FIELDS = {"role", "content", "weight", "tool_calls", *REASONING_FIELDS}


class Answer(NamedTuple):
    conversation: Conversation
    turns: list[Parts]  # empty for plain strings
    reward: float | list[float] | None


@dataclass
class Draft:
    answers: list[Answer] = field(default_factory=list)
    prompt: str | Chat | None = None  # as reward functions get it
    prompt_texts: list[str] = field(default_factory=list)  # a rendered chat, or plain strings that alternate
    chat: bool = False
    conversation: Conversation | None = None  # of the prompt, for an `Interaction`
    notes: set[str] = field(default_factory=set)  # each ends the sentence "3 of 9 rows ..."
    unused: set[str] = field(default_factory=set)  # columns, and fields of messages
    forms: set[str] = field(default_factory=set)  # each ends "The first row ..."

    def texts(self) -> Iterator[str]:
        """What tokenizing it will most likely encode."""
        yield from self.prompt_texts[:1]
        for conversation, turns, _ in self.answers:
            if turns:
                yield from (text for turn in turns for text in turn.texts)
            else:
                yield from (conversation.turns[0], "".join(conversation.turns[:2]))


class Interaction(NamedTuple):
    """Rollouts have several turns, so every prompt is a chat."""

    tools: list[dict[str, Any]]  # the schemas of those that can be called. They take the place of a row's own.
    has_environment: bool  # which may write the whole prompt


@dataclass(frozen=True)
class Drafter:
    """Finds a prompt to complete, `answers` to learn from, or both. `lenient` is content with either."""

    encoder: ChatEncoder
    prompts: bool = False
    answers: Answers | None = None
    lenient: bool = False
    settings: DataSettings = field(default_factory=DataSettings)
    interaction: Interaction | None = field(default=None, kw_only=True)

    def renamed(self, record: Any) -> Values:
        if isinstance(record, str | list):
            column = "text" if isinstance(record, str) else "messages"
            return {"prompt" if self.lenient or not self.answers else column: record}
        if not isinstance(record, Mapping):
            raise UserError(f"a row must be an object with columns, not {record!r:.60}")
        if not (columns := self.settings.renames):
            return record
        for ours, theirs in columns.items():
            if theirs not in record and not (self.lenient and self.answers):
                raise UserError(f"data.columns.{ours}={theirs}, but its columns are {list(record)}")
        return {**record, **{ours: record[theirs] for ours, theirs in columns.items() if theirs in record}}

    def draft(self, record: Values) -> Draft:
        """`record` has been renamed."""
        values, draft, renames = formats.known_columns(record), Draft(), self.settings.renames
        if "text" in renames and "text" in values:
            values.pop("instruction", None)
        answers = self._answers(values, record)
        prompt = self._prompt(values, answers) if self.prompts else None
        if self.prompts and prompt is None and not answers and self.interaction and self.interaction.has_environment:
            prompt = Conversation(formats.as_chat([""]), ())
        found = [prompt is not None] * self.prompts + [bool(answers)] * bool(self.answers)
        if not (any if self.lenient else all)(found):
            needs = ["prompt"] * (self.prompts and prompt is None)
            needs += [_COLUMNS.get(self.answers, "chosen and rejected")] if self.answers and not answers else []
            raise UserError(_with_columns(f"it needs a value for {', or '.join(needs)}", record, "NAME"))
        used = {"scored": {"reward"}, "labelled": {"label"}}.get(self.answers or "", set())
        for given, reward in answers:
            conversation = self._suited(given, values, draft, document=len(given.turns) == 1)
            used.update(conversation.columns)
            draft.answers.append(self._rendered(conversation, reward, draft))
        if prompt is not None:
            conversation = self._suited(prompt, values, draft, document=False)
            used.update(conversation.columns)
            self._add_prompt(prompt, conversation, draft)
        used.update(theirs for ours, theirs in renames.items() if ours in used)
        for column, value in record.items():
            read = column in used or (values.get(name := formats.plain_name(column)) is value and name in used)
            if not (read or formats.is_blank(value)):
                draft.unused.add(f"the column {column}")
        return draft

    def _answers(self, values: Values, record: Values) -> list[tuple[Conversation, Any]]:
        kind, templated = self.answers, bool(self.encoder.template)
        if kind in ("paired", "ranked") or (kind == "labelled" and "label" not in values):
            try:
                pair = formats.pair(values, templated)
            except formats.NoPrompt as error:
                raise UserError(_with_columns(str(error), record, "prompt")) from None
            if pair and pair[0].turns == pair[1].turns:
                raise UnusableRow("have equal chosen and rejected completions")
            if pair or kind != "labelled":
                return [(pair[0], 1.0), (pair[1], 0.0)] if pair else []
        if not (kind and (answer := formats.answer(values, templated))):
            return []
        if kind == "plain":
            return [] if self.lenient and answer.is_chat and not answer.trained else [(answer, None)]
        column = "reward" if kind == "scored" else "label"
        if column not in values and self.lenient:
            return []
        if column not in map(formats.plain_name, record):
            raise UserError(_with_columns(f"it has no {column}", record, column))
        if kind == "scored":
            return [(answer, formats.reward(values))]
        return [(answer.only_last_answer(), formats.label(values))]

    def _prompt(self, values: Values, answers: list[tuple[Conversation, Any]]) -> Conversation | None:
        templated = bool(self.encoder.template)
        if not answers and "completion" not in values and (own := formats.prompt(values, templated)):
            return own
        if answers:
            return answers[0][0].before_last_answer()
        whole = formats.answer(values, templated)
        prompt = whole and whole.before_last_answer()
        answer_columns = ("completion", "output", "chosen", "rejected")
        return prompt and prompt._replace(columns=tuple(x for x in prompt.columns if x not in answer_columns))

    def _suited(self, conversation: Conversation, values: Values, draft: Draft, document: bool) -> Conversation:
        """In the form that the model takes, with the system prompt, tools and template variables that apply."""
        s, turns, template = self.settings, conversation.turns, self.encoder.template
        system = formats.string(values, "system") or s.system_prompt
        if not conversation.is_chat:
            rendered = s.format != "chat" and template.has_rendered(turns[0])
            wants_chat = bool(self.interaction) or template.is_instruct
            if document or not (s.format == "chat" or (s.format == "auto" and wants_chat and not rendered)):
                form = "of rendered text" if rendered else "of raw strings"
                draft.forms.add("that is a document" if document else form)
                return conversation if rendered else self._raw(conversation, None if document else system)
            draft.forms.add("of strings made into a chat")
            conversation = conversation._replace(turns=(turns := formats.as_chat(turns)))
        draft.chat, columns = True, [*conversation.columns, "tools", "chat_template_kwargs"]
        has_own = turns[0]["role"] in ("system", "developer")
        columns += ["system"] if not has_own or turns[0]["content"] == system else []
        added = [{"role": "system", "content": system}] if system and not has_own else []
        variables = s.chat_template_kwargs
        if "chat_template_kwargs" in values:
            own = messages.structured(values["chat_template_kwargs"], "chat_template_kwargs")
            if not isinstance(own, Mapping):
                raise UserError(f"chat_template_kwargs must be an object, not {own!r:.60}")
            variables = {**variables, **own}
        draft.unused.update(f"the template variable {name}" for name in variables if not template.mentions(name))
        tools = messages.tools(values["tools"]) if not formats.is_blank(values.get("tools")) else None
        if self.interaction and self.interaction.tools:
            tools = self.interaction.tools
            columns.remove("tools")
        conversation = Conversation(added + turns, tuple(columns), conversation.given + len(added), tools, variables)
        self._describe(conversation, draft)
        return conversation

    def _raw(self, conversation: Conversation, system: str | None) -> Conversation:
        """A typed BOS at the start and a typed EOS at an answer's end are tokens. Elsewhere they are text."""
        first, *rest = turns = conversation.turns
        if self.settings.format != "raw":
            tokenizer, escaped = self.encoder.tokenizer, self.encoder.template.escaped
            bos, eos = tokenizer.bos_token or "", tokenizer.eos_token or ""
            first, *rest = turns = list(map(escaped, turns))
            first = bos + first.removeprefix(escaped(bos)) if first.startswith(escaped(bos)) else first
            first, *rest = (
                text.removesuffix(escaped(eos)) + eos
                if (n % 2 or len(turns) == 1) and text.endswith(escaped(eos))
                else text
                for n, text in enumerate([first, *rest])
            )
        if not system:
            return conversation._replace(turns=[first, *rest])
        return conversation._replace(turns=[f"{system}\n\n{first}", *rest], columns=(*conversation.columns, "system"))

    def _describe(self, conversation: Conversation, draft: Draft) -> None:
        for message in conversation.turns:
            if message["role"] == "system":
                draft.forms.add("with a system prompt")
            if "</think>" in message["content"] or (len(message) > 2 and messages.reasoning(message)):
                draft.forms.add("with reasoning")
            if conversation.tools or "tool_calls" in message:
                draft.forms.add("with tools")
            for name in message.keys() - _OUR_FIELDS if len(message) > 2 else ():
                if not self.encoder.template.mentions(name):
                    draft.unused.add(f"the message field {name}")

    def _rendered(self, conversation: Conversation, reward: Any, draft: Draft) -> Answer:
        turns, count = conversation.turns, len(conversation.trained) or 1
        if count > 1:
            draft.forms.add("with several trained turns")
        if isinstance(reward, list) and len(reward) != count:
            raise UserError(f"it has {len(reward)} rewards for {count} trained assistant turns. Give one, or one each.")
        if not conversation.is_chat:
            if len(turns) > 1 and len(turns) % 2:
                raise UserError(f"a dialogue of strings must end with a completion, but this has {len(turns)} turns")
            rendered, first, last = [], turns[0], turns[-1]
        else:
            template = self.encoder.template
            prepared, whole = template.prepared(conversation), self.answers == "ranked"
            rendered = self.encoder.parts(trained_turns(template, prepared, draft.notes, whole))
            final = turns[conversation.trained[-1]]
            first = turns[conversation.given - 1]["content"]
            last = final["content"] or "tool_calls" * ("tool_calls" in final)
            if turns[0]["role"] == "assistant" and conversation.given == 1 and turns[0].get("weight", 1):
                draft.notes.add("begin with an assistant message, which follows no prompt and is not trained")
        if not last.strip():
            draft.notes.add("have an empty completion")
        if len(turns) == 2 and not first:
            draft.notes.add("have an empty prompt")
        return Answer(conversation, rendered, reward)

    def _add_prompt(self, given: Conversation, suited: Conversation, draft: Draft) -> None:
        if not suited.is_chat and self.interaction:
            raise UserError("tools and environments need a chat, but its prompt is raw text. Give it as messages.")
        if not suited.is_chat:
            draft.prompt, draft.prompt_texts = "".join(given.turns), suited.turns
            return
        template = self.encoder.template
        prepared = template.prepared(suited)
        draft.conversation = suited if self.interaction else None
        draft.prompt = given.turns[0] if not given.is_chat and len(given.turns) == 1 else suited.turns
        draft.prompt_texts = [template.render(prepared.turns, prepared, True)]
        check_context(template, prepared, len(prepared.turns), draft.prompt_texts[0], draft.notes)


def _with_columns(fault: str, record: Values, name: str) -> str:
    return f"{fault}; its columns are {list(record)}. Rename one with data.columns.{name}=ITS_NAME."
