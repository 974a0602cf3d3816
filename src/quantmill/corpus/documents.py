"""A corpus is made of documents, and each row of a table or a dataset gives one."""

import io
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TextIO

from quantmill.config.fields import as_list
from quantmill.corpus import api_logs, turns
from quantmill.corpus.turns import Turn, is_conversation
from quantmill.corpus.values import PROSE, Fields, as_text, decoded, field_name, is_empty, unread
from quantmill.errors import QuantmillError, suggestion

# A document is {"text": str}, or {"messages": list of turns, "tools": list or None}.
# The passages of a long row have the same "row", and so do the branches of a conversation.
# Until a log's rows are joined, one may have an "id", and name in "follows" the id of the row that it continues.
Document = dict[str, Any]

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_USUAL_FIELDS = (*_CHAT_FIELDS, "text", "content", "contents")
REQUESTS = ("instruction", "prompt", "question", "query", "problem", "user", "human", "input")
REPLIES = ("output", "response", "completion", "answer", "reply", "assistant", "chosen", "completions", "solution")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions")
_REQUEST_IDS = ("custom_id", "request_id", "requestid", "correlation_id", "trace_id", "id")
_UNWANTED = (False, "false", "False", "FALSE")  # TRL's unpaired preferences label a bad completion so.
_HISTORIES = ("history", "chat_history", "conversation_history")


class Found(NamedTuple):
    field: str | None  # Plain text has none.
    document: Document | None  # An empty row gives none.
    left_out: Collection[str] = ()  # Each names something of the row that the document lacks.


def size_chars(document: Document) -> int:
    return len(document["text"]) if "text" in document else sum(map(len, turns.texts(document["messages"])))


def passages(stream: TextIO, size: int) -> Iterator[Document]:
    """Cut text after about `size` characters: at a blank line if one comes soon, and otherwise at a line's end."""
    lines: list[str] = []
    held = 0
    while line := stream.readline(size):
        lines.append(line)
        held += len(line)
        if held >= (size if line.isspace() else size * 1.25):
            yield {"text": "".join(lines)}
            lines, held = [], 0
    if lines:
        yield {"text": "".join(lines)}


def split(document: Document, size: int) -> Iterator[Document]:
    return passages(io.StringIO(document["text"], newline=None), size) if "text" in document else iter([document])


def names_text(names: Collection[str], field: str | None) -> bool:
    """Say whether a row with these columns or keys is known to hold a document."""
    found = set(map(field_name, names))
    is_pair = found & {*REQUESTS} and found & {*REPLIES}
    named = {field_name(field), field_name(field.partition(".")[0])} if field else set()
    return bool(is_pair or found & {*named, *_USUAL_FIELDS, "request", "request_body"})


def from_row(row: Any, field: str | None, where: str) -> Found:
    """Read a row. Unless `field` says what to read, the result names any other field that holds text."""
    reader = _Reader(row if isinstance(row, Mapping) else {"the whole row": row}, where)
    try:
        document = reader.document(field)
        if not field:
            taken = [document["text"]] if document and "text" in document else turns.texts(reader.messages)
            reader.left_out.update(f'the field "{name}"' for name in unread(reader.fields, taken))
    except RecursionError as error:
        raise QuantmillError(f"{where}: the row is nested too deeply; correct it") from error
    names = " + ".join(reader.names) if isinstance(row, Mapping) else "the whole row"
    return Found(names, document, reader.left_out)


class _Reader:
    """This takes the parts of a document out of one row's fields."""

    def __init__(self, row: Mapping[str, Any], where: str) -> None:
        self.row, self.where, self.fields = row, where, Fields(row)
        self.is_logged = False  # The row is known to hold a request to an API.
        self.names: list[str] = []
        self.messages: list[Turn] = []
        self.left_out: set[str] = set()

    def document(self, field: str | None) -> Document | None:
        request_id = as_text(self.fields.get(self.fields.first(*_REQUEST_IDS) or ""))
        name = self._named(field) if field else None
        response = self._unwrap(name)
        if response is not None and not (name or self.fields.first(*_USUAL_FIELDS, *REQUESTS)):
            return self._lone_reply(response, request_id)
        if self.fields.get("label") in _UNWANTED and self.fields.keys() >= {"prompt", "completion"}:
            self.fields.clear()
            self.left_out.add("completions whose label is false")
            return None
        name = name or self._main()
        value = self._take(name)
        is_asked = name in REQUESTS and not field and (self._reply_name() or self.is_logged)
        if (is_asked or (response and response["output"])) and not isinstance(value, list):
            value = self._request(value)
        if is_empty(value):
            return None
        if isinstance(value, str):
            return {"text": as_text(value)}
        if not isinstance(value, list):
            found = type(value).__name__
            raise QuantmillError(f"{self.where}: found {found}, not text or a conversation; set `field`")
        self.messages = self._turns(value)
        if name in (*REPLIES, "rejected") and self.fields.first(*REQUESTS):
            self._prepend(self._said("user", self._take(self.fields.first(*REQUESTS))))
        if response is not None:
            self._add_response(response)
        if not self.messages:
            return None
        self._add_reply()
        self._prepend(self._history())
        if self.fields.first(*_SYSTEMS) and self.messages[0]["role"] != "system":
            self._prepend(self._said("system", self._take(self.fields.first(*_SYSTEMS))))
        return {"messages": self.messages, "tools": self._tools(), **self._links(response, request_id)}

    def _named(self, field: str) -> str:
        """Return the name of the field that the user chose. If it is nested, its neighbours join the row's fields."""
        if field in self.row:
            self.fields[field_name(field)] = self.row[field]
        if field_name(field) in self.fields:
            return field_name(field)
        *path, last = re.split(r"\]?\.|\]?\[", field.removesuffix("]"))
        if not (path and api_logs.lift(self.fields, path) and field_name(last) in self.fields):
            known = suggestion(last, self.fields) if path else suggestion(field, map(str, self.row))
            raise QuantmillError(f'{self.where}: there is no field "{field}"; {known}')
        return field_name(last)

    def _unwrap(self, named: str | None) -> Mapping[str, Any] | None:
        """Make a logged request's fields those of the row, and return its response if that has an API's form."""
        fields = self.fields
        places = api_logs.ENVELOPES if named or names_text(fields, None) else list(fields)
        path = api_logs.find_request(fields, [name for name in places if name != named])
        api_logs.lift(fields, path)
        chosen = {named: fields.pop(named)} if named else {}
        response = api_logs.take_response(fields)
        fields |= chosen
        self.is_logged = bool(path) or response is not None or api_logs.is_request(fields)
        for name in {"user", "text"} - {named} if self.is_logged else ():  # An API takes an id and a format by these.
            is_id = name == "user" and not PROSE.search(as_text(fields.get(name)))
            if is_id or isinstance(fields.get(name), Mapping):
                fields.pop(name, None)
        return response

    def _lone_reply(self, response: Mapping[str, Any], request_id: str) -> Document | None:
        """Read a response whose request is in another row, as in the results of a batch."""
        self._add_response(response)
        if not self.messages:
            return None
        links = self._links(response, request_id) | {"follows": f"request {request_id}"}
        return {"messages": self.messages, "tools": None, **links}

    def _add_response(self, response: Mapping[str, Any]) -> None:
        self.names.append("response")
        said = self._turns(response["output"])
        if not said:
            self.left_out.add("responses that are errors or empty")
        elif self.messages and self.messages[-1]["role"] == said[0]["role"] == "assistant":
            begun = self.messages.pop()["content"]  # The request began the reply, or the log has it twice.
            said[0]["content"] = begun + said[0]["content"].removeprefix(begun)
        self.messages += said

    def _links(self, response: Mapping[str, Any] | None, request_id: str) -> dict[str, str]:
        """Return the id by which another row may continue this one, and that of the row which this one continues."""
        links, logged = {}, {**self.fields, **(response or {})}
        if request_id and self.messages[-1]["role"] != "assistant":
            links["id"] = f"request {request_id}"
        elif response and response.get("id"):
            links["id"] = f"response {as_text(response['id'])}"
        elif request_id and "previous_response_id" in logged:
            links["id"] = f"response {request_id}"
        if previous := as_text(logged.get("previous_response_id") or self.fields.get("previous_response_id")):
            links["follows"] = f"response {previous}"
        return links

    def _main(self) -> str | None:
        """Return the name of the field that holds the text, the conversation or the request."""
        fields = self.fields
        requests = [name for name in REQUESTS if name in fields]
        if usual := fields.first(*_USUAL_FIELDS):
            return usual
        if requests and (self._reply_name() or self.is_logged):
            return fields.first(*requests) or requests[0]
        if listed := [name for name in (*requests, "chosen") if is_conversation(fields.get(name))]:
            return listed[0]
        if fields.keys() >= {"chosen", "rejected"}:  # Each of the two holds the prompt too.
            return "chosen"
        empty = [name for name in _USUAL_FIELDS if name in fields]
        if empty or len(fields) <= 1:
            return next(iter(empty or fields), None)
        raise QuantmillError(
            f"{self.where}: cannot tell which field holds the text; set `field` to one of {', '.join(fields)}"
        )

    def _take(self, name: str | None) -> Any:
        """Remove and return a field's value. A conversation that a cell spells is parsed."""
        if name is None:
            return None
        self.names.append(name)
        value = self.fields.pop(name)
        if not (isinstance(value, str) and re.match(r"\s*\[\s*[{\]]", value)):
            return value
        if name in _CHAT_FIELDS and not isinstance(decoded(value), list):
            raise QuantmillError(f'{self.where}: the conversation in "{name}" is not valid JSON; correct it')
        return decoded(value) if name in _CHAT_FIELDS or is_conversation(value) else value

    def _reply_name(self) -> str | None:
        return self.fields.first(*REPLIES) or next((name for name in REPLIES if name in self.fields), None)

    def _request(self, request: Any) -> list[Turn] | None:
        """Join a request with its input or context. A row in which it or the reply is null gives nothing."""
        reply = self.fields.get(str(self._reply_name()), "")
        reply = "" if self.is_logged and is_empty(reply) else reply
        if any(is_empty(value) and value != "" for value in (request, reply)):
            if not (is_empty(request) and is_empty(reply)):
                self.left_out.add("a request without a reply, or a reply without a request")
            return None
        parts = [turn["content"] for turn in self._said("user", request)]
        for name in ("input", "context", "prompt", "question", "query"):
            value = self.fields.get(name)
            is_detail = name in ("input", "context")
            if not isinstance(value, str | int | float) or is_conversation(value):
                continue
            if is_detail or not (parts[0] in as_text(value) or as_text(value) in parts[0]):
                parts += filter(None, [as_text(self._take(name))])
        return [{"role": "user", "content": "\n\n".join(parts)}]

    def _add_reply(self) -> None:
        name = self._reply_name()
        continues = name and self.names[0] in REQUESTS and is_conversation(self.fields[name])
        if self.messages[-1]["role"] == "assistant" and not continues:
            return
        if name is None or (is_empty(self.fields[name]) and self.names[0] not in REQUESTS):
            return
        said = self._said("assistant", self._take(name))
        if not said:
            return
        reasoning = self.fields.first(*turns.REASONING)
        if reasoning and isinstance(self.fields[reasoning], str) and "reasoning_content" not in said[-1]:
            said[-1]["reasoning_content"] = as_text(self._take(reasoning))
        asked, self.messages = self.messages, said
        self._prepend(asked)

    def _history(self) -> list[Turn]:
        """Return the earlier turns, which are logged as turns, as pairs of texts, or as texts in alternation."""
        name = self.fields.first(*_HISTORIES) or "context"
        history = decoded(self.fields.get(name))
        if not isinstance(history, list) or (name == "context" and not is_conversation(history)):
            return []
        self._take(name)
        said: list[Any] = []
        for item in history:
            pair = Fields(item if isinstance(item, Mapping) and not turns.is_turn(item) else {})
            is_pair = pair.first(*REQUESTS) and pair.first(*REPLIES)
            said += [pair.take(*REQUESTS), pair.take(*REPLIES)] if is_pair else as_list(item)
        roles = itertools.cycle(["user", "assistant"])
        return self._turns(
            [item if isinstance(item, Mapping) else {"role": next(roles), "content": item} for item in said]
        )

    def _tools(self) -> list[Any] | None:
        name = self.fields.first("tools", "functions")
        tools = decoded(self.fields[name]) if name else None
        if not (isinstance(tools, list) and any(isinstance(tool, dict) for tool in tools)):
            return None
        self.fields.pop(str(name))
        defined = (tool for tool in tools if isinstance(tool, dict))
        return [_as_function(tool) if name == "functions" or _is_flat(tool) else tool for tool in defined]

    def _prepend(self, earlier: list[Turn]) -> None:
        """Put turns before the others and after their system prompt, unless they already start that way."""
        start = int(self.messages[0]["role"] == "system" and self.messages[:1] != earlier[:1])
        if self.messages[start : start + len(earlier)] != earlier:
            self.messages[start:start] = earlier

    def _said(self, role: str, value: Any) -> list[Turn]:
        """Return the turns of a field, which holds either turns or what this role says."""
        if any(map(turns.is_turn, as_list(value))):
            return self._turns(as_list(value))
        is_steps = isinstance(value, list) and all(isinstance(step, str) for step in value)
        return self._turns([{"role": role, "content": "\n".join(value) if is_steps else value}])

    def _turns(self, items: list[Any]) -> list[Turn]:
        return turns.read(items, self.where, self.left_out)


def _is_flat(tool: dict[str, Any]) -> bool:
    """Say whether a tool is defined as in Anthropic's API or the Responses API, and not as chat templates take it."""
    return "input_schema" in tool or (tool.get("type") == "function" and "name" in tool)


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}
