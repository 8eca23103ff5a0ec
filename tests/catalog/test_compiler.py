from datetime import date
from functools import lru_cache
from types import new_class
from typing import Annotated, Literal

import httpx
import pytest
from asgiref.sync import sync_to_async
from pydantic import BaseModel, Field
from redis.asyncio import Redis

from mcp_cluster import (
    CacheHint,
    CompileError,
    ContentAnnotations,
    Icon,
    McpRequest,
    PromptArgument,
    Server,
    Service,
    Tool,
    compile_server,
)
from tests.support.declaring import prompt, resource, server


class Store:
    pass


class Hen:
    def __init__(self, egg: "Egg"): ...


class Egg:
    def __init__(self, hen: Hen): ...


class Visitor:
    def __init__(self, request: McpRequest): ...


def taking(annotation):
    def handle(self, id: annotation): ...

    return handle


async def async_match(uri): ...


def yielding(self):
    yield True


def faults_of(declared):
    with pytest.raises(CompileError) as caught:
        compile_server(declared)
    return caught.value.faults


# What is wrong with a resource at a sound template, and the words of its fix.
RESOURCE_FAULTS = [
    ({"uri": "r://both"}, "exactly one of uri and uri_template"),
    ({"uri_template": ""}, "exactly one of uri and uri_template"),
    ({"uri_template": "", "uri": "guide"}, "no scheme"),
    ({"uri_template": "", "uri": "r://a\n"}, "control character"),
    ({"uri_template": "", "uri": "r://%zz"}, "write a percent sign as %25"),
    ({"uri_template": "", "uri": "r://a<b"}, "write it as %3C"),
    ({"uri_template": "", "uri": "r://{id}"}, "declare it as uri_template"),
    ({"uri_template": "", "uri": "r://m", "match": staticmethod(lambda uri: None)}, "match needs a uri_template"),
    ({"uri_template": "pages/{id}"}, "start it with a literal scheme"),
    ({"uri_template": "r://{id:int}"}, "{id:int}"),
    ({"uri_template": "r://{a}{b}"}, "add a static match(uri)"),
    ({"match": lambda self, uri: None}, "@staticmethod or @classmethod"),
    ({"match": staticmethod(async_match)}, "not async"),
    ({"match": staticmethod(lambda uri, store: None)}, "that takes the URI"),
    ({"handle": None}, "needs a handle method"),
    ({"handle": lambda: ""}, "needs self"),
    ({"handle": taking(int)}, "`id: Annotated[int, int]`"),
    ({"handle": taking(int | None)}, "`id: Annotated[int, int]`"),
    ({"handle": taking(date)}, "`id: Annotated[date, your_function]`"),
    ({"handle": taking(bool)}, "`id: Annotated[bool, your_function]`"),
    ({"handle": taking(Literal["a"])}, "Annotated[Literal['a'], your_function]"),
    ({"handle": taking(Annotated[bool, bool])}, "would be True for 'false'"),
    ({"handle": taking(Annotated[int, int, Field(gt=0)])}, "no constraints"),
    ({"handle": taking("Missing")}, "Import it at the module's top"),
    ({"handle": lambda self, store: ""}, "add its type to the server's services"),
    ({"uri_template": "r://q{?id}", "handle": taking(str)}, "`id: str | None = None`"),
    ({"uri_template": "r://l/{id*}", "handle": taking(str)}, "arrives as list[str]"),
    ({"authorize": taking(str)}, "`id: str | None = None`"),
    ({"authorize": lambda self, di=None: True}, "has no source"),
    ({"handle": taking(Annotated[int, int]), "authorize": lambda self, id=None: True}, "convert 'id' as handle does"),
    ({"authorize": yielding}, "must return its result"),
    ({"authorize": False}, "must be a method"),
    ({"authorise": lambda self: False}, "Rename it to authorize"),
    ({"should_register": lambda self: False}, "Rename it to shouldRegister"),
    ({"shouldregister": lambda self: False}, "Rename it to shouldRegister"),
    ({"Authorize": lambda self: False}, "Rename it to authorize"),
    ({"autorize": lambda self: False}, "Rename it to authorize"),
    ({"mimeType": "text/csv"}, "Rename it to mime_type"),
    ({"complete": taking(str)}, "annotate it as McpRequest"),
    ({"members": lambda self, limit: []}, "after and limit"),
    ({"name": " "}, "not blank"),
    ({"title": 1}, "title must be a string"),
    ({"description": ("a",)}, "description must be a string"),
    ({"icons": Icon("https://a.example/i.png")}, "a comma after it"),
    ({"icons": [Icon("javascript:alert(1)")]}, "an http(s) URL"),
    ({"icons": [Icon("https://a.example/i.png", sizes=["big"])]}, "like '48x48'"),
    ({"meta": {"a b": 1}}, "like 'name'"),
    ({"meta": {"a": object()}}, "only JSON values"),
    ({"cache": 60}, "a CacheHint"),
    ({"cache": CacheHint(-1)}, "0 or more"),
    ({"cache": CacheHint(1, "shared")}, "'private' or 'public'"),
    ({"mime_type": "json"}, "like 'text/plain'"),
    ({"size": -1}, "0 or more"),
    ({"size": True}, "0 or more"),
    ({"annotations": {"priority": 1}}, "a ContentAnnotations"),
    ({"annotations": ContentAnnotations(priority=1.1)}, "from 0 to 1"),
    ({"annotations": ContentAnnotations(audience=["admin"])}, "'user' or 'assistant'"),
    ({"annotations": ContentAnnotations(last_modified="yesterday")}, "ISO 8601"),
    ({"allow_unsafe_paths": "no"}, "True or False"),
]
PROMPT_FAULTS = [
    ({"arguments": PromptArgument("id")}, "a comma after it"),
    ({"arguments": ["id"]}, "a PromptArgument"),
    ({"arguments": [PromptArgument("id")] * 2}, "Remove one"),
    ({"arguments": [PromptArgument("id")], "handle": taking(str)}, "Give it a default"),
    ({"arguments": [PromptArgument("id", required=True)], "handle": taking(dict)}, "arrives as str"),
    ({"handle": taking(str)}, "has no source"),
]


def test_every_fault_is_reported_at_once_with_its_class_and_its_fix():
    classes = {
        resource(f"r{n}://{{id}}", f"Resource{n}", **fields): fix for n, (fields, fix) in enumerate(RESOURCE_FAULTS)
    }
    classes |= {prompt(f"Prompt{n}", **fields): fix for n, (fields, fix) in enumerate(PROMPT_FAULTS)}
    faults = faults_of(server(*classes))
    for cls, fix in classes.items():
        own = [fault for fault in faults if fault.startswith(f"{cls.__name__}: ")]
        assert len(own) == 1 and fix in own[0], (vars(cls), own)
    assert len(faults) == len(classes)


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"resources": resource("r://a")}, "SampleServer: resources must be a tuple"),
        ({"resources": [prompt()]}, "SampleServer: resources takes subclasses of Resource"),
        ({"resources": [resource("r://a")] * 2}, "Sample: is in resources twice"),
        (
            {"resources": [resource("r://a", "A"), resource("r://{b}", "AResource")]},
            "AResource: has the name 'a', as A",
        ),
        ({"resources": [resource("r://a", "A"), resource("R://%61", "B")]}, "B: clashes with A"),
        ({"prompts": [prompt("A"), prompt("APrompt")]}, "APrompt: has the name 'a', as A"),
        ({"version": None}, "SampleServer: version must be"),
        ({"list_changed": 1}, "SampleServer: list_changed must be True or False"),
        ({"listChanged": True}, "SampleServer: listChanged has no effect. Rename it to list_changed"),
        ({"resource": (resource("r://a"),)}, "SampleServer: resource has no effect. Rename it to resources"),
        ({"authorize": lambda self: False}, "SampleServer: authorize has no effect on a server"),
        ({"services": [Store()]}, "SampleServer: each of services must be a class"),
        ({"services": [Service(str, lambda: "a")]}, "SampleServer: a service cannot provide"),
        ({"services": [Service(Store, scope="session")]}, "Store: scope must be"),
        ({"services": [Store, Service(Store, lambda: Store())]}, "Store: is provided twice"),
        ({"services": [Hen, Egg]}, "Hen: services need each other in a circle (Hen -> Egg -> Hen)"),
        ({"services": [Egg]}, "Egg: parameter 'hen' of its factory has no source"),
        ({"services": [Visitor]}, "Visitor: outlives the request that it asks for. Give it scope='request'"),
    ],
)
def test_a_servers_own_fault_names_its_class(fields, fault):
    [found] = faults_of(server(**fields))
    assert found.startswith(fault)


def test_a_misspelled_override_is_a_fault_and_an_overridden_helper_is_not():
    base = resource("r://a", authorize=lambda self: self.authorized(), authorized=lambda self: True)
    compile_server(server(type("Strict", (base,), {"authorized": lambda self: False})))
    [fault] = faults_of(server(type("Open", (base,), {"authorise": lambda self: False})))
    assert "Rename it to authorize" in fault


def test_a_similar_name_with_another_kind_of_value_is_left_alone():
    declared = resource("r://a", MIME_TYPES={"a": "text/plain"}, authorizer=Store(), reauthorize=lambda self: None)
    assert compile_server(server(declared, PROMPT="Be brief.", tool=lambda cls: cls)).resources


class Booking(BaseModel):
    seats: int = 1


def taking_a_booking(self, input: Booking): ...


@pytest.mark.parametrize(
    ("base", "handle", "fix"),
    [
        (Tool[Booking], lambda self, seats=1: "", "arguments all arrive in `input`"),
        (Tool, lambda self, **arguments: "", "arguments all arrive in `input`"),
        (Tool, taking_a_booking, "Derive the class from Tool[Booking]"),
    ],
)
def test_a_tool_that_would_not_get_its_arguments_is_a_fault(base, handle, fix):
    [fault] = faults_of(server(new_class("Book", (base,), exec_body=lambda body: body.update(handle=handle))))
    assert fix in fault


@pytest.mark.parametrize(
    ("base", "handle"),
    [(Tool[Annotated[Booking, Field(title="B")]], taking_a_booking), (Tool, lambda self, request, **_: "")],
)
def test_a_tool_that_can_get_its_arguments_compiles(base, handle):
    assert compile_server(server(new_class("Book", (base,), exec_body=lambda body: body.update(handle=handle)))).tools


def test_another_packages_class_is_a_service_whatever_its_optional_parameters_are_annotated_with():
    catalog = compile_server(server(services=[httpx.AsyncClient, Redis]))
    assert [provider.make for provider in catalog.providers] == [httpx.AsyncClient, Redis]


def test_none_may_be_allowed_inside_annotated():
    declared = resource("r://q{?id}", handle=taking(Annotated[int | None, int]))
    [entry] = compile_server(server(declared)).templates.values()
    assert [entry.handle.bind(None, values) for values in ({}, {"id": "7"})] == [{"id": None}, {"id": 7}]


def test_only_a_server_class_compiles():
    assert "not an instance" in faults_of(Server())[0]


@pytest.mark.parametrize(
    ("class_name", "name"),
    [
        ("GuideResource", "guide"),
        ("HTTPStatusResource", "http-status"),
        ("V2Api", "v2-api"),
        ("ResourceMap", "resource-map"),
    ],
)
def test_a_name_is_the_class_without_its_suffix_in_kebab_case(class_name, name):
    catalog = compile_server(server(resource("r://a", class_name), prompt("CodeReviewPrompt")))
    assert (catalog.name, catalog.resources["r://a"].name, [*catalog.prompts]) == ("sample", name, ["code-review"])


@pytest.mark.parametrize(
    "handle",
    [
        staticmethod(lambda id: ""),
        classmethod(lambda cls, id: ""),
        lru_cache(lambda self, id: ""),
        sync_to_async(lambda self, id: ""),
        taking(Annotated[str, "The order's number."]),
    ],
)
def test_any_kind_of_method_takes_its_variables(handle):
    [entry] = compile_server(server(resource("r://{id}", handle=handle))).templates.values()
    assert entry.handle.bind(None, {"id": "7"}) == {"id": "7"}


def test_compiling_makes_no_instance_or_service():
    def refuse(*self):
        raise AssertionError

    catalog = compile_server(server(resource("r://a", __init__=refuse), services=[Service(Store, refuse)]))
    assert list(catalog.resources) == ["r://a"]


@pytest.mark.parametrize("value", ["..", "/x", "a/../b"])
def test_uri_for_refuses_a_value_that_a_read_would(value):
    guarded, open_to_all = resource("a://x/{id}"), resource("b://x/{id}", "Open", allow_unsafe_paths=True)
    compile_server(server(guarded, open_to_all))
    with pytest.raises(ValueError, match="Unsafe"):
        guarded.uriFor(id=value)
    assert open_to_all.uriFor(id=value).startswith("b://x/")
