import pytest

from lightning_shards import JsonLines, ShardsError, Tar
from lightning_shards.finding.braces import expand_braces, has_braces
from tests.formats.awkward import tar
from tests.reading import read_all
from tests.storage.folders import doubts_of, names_of, put_all
from tests.storage.stores import on

everywhere = on("disk", "file", "http", "s3", "hf", "memory")


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("s-{000..002}.tar", "s-000.tar s-001.tar s-002.tar"),
        ("{8..10}", "8 9 10"),
        ("{8..010}", "008 009 010"),
        ("{2..0}", "2 1 0"),
        ("{0..7..3}", "0 3 6"),
        ("{5..5}", "5"),
        ("{a..c}", "a b c"),
        ("{b,a}/{0..1}", "b/0 b/1 a/0 a/1"),
        ("a{,.gz}", "a a.gz"),
        ("{a,b{1..2},c{x,y}}", "a b1 b2 cx cy"),
        ("{id}/{a,b}", "{id}/a {id}/b"),
        ("{{a,b}", "{a {b"),
        ("}/{a,b}/{", "}/a/{ }/b/{"),
        ("x,y/{a,b}", "x,y/a x,y/b"),
        ("{x{a,b}}", "{xa} {xb}"),
        (r"\\host\data\{a\1,b}", r"\\host\data\a\1 \\host\data\b"),
        ("https://me:{a,b}@host/{0..1}?q={a,b}", "https://me:{a,b}@host/0?q={a,b} https://me:{a,b}@host/1?q={a,b}"),
    ],
)
def test_braces_expand_as_in_a_shell(pattern, paths):
    assert has_braces(pattern) and expand_braces(pattern) == paths.split()


@pytest.mark.parametrize("path", ["a.csv", "{id}.csv", "{}", "{a,b", "a,b}", "{1..b}", "https://host/a?q={a,b}"])
def test_other_braces_are_part_of_the_name(path):
    assert not has_braces(path) and expand_braces(path) == [path]


@everywhere
def test_a_range_gives_its_shards_and_no_other(store):
    url = put_all(store, {f"s-{number:03}.tar": tar([(f"{number}.txt", b"x")]) for number in range(4)})
    records = read_all(Tar(f"{url}/s-{{000..002}}.tar", storage_options=store.options))
    assert [record["__key__"] for record in records] == ["0", "1", "2"]
    with pytest.raises(ShardsError, match=r"s-004\.tar does not exist"):
        names_of(store, "data/s-{000..005}.tar")


@everywhere
def test_a_name_that_really_has_braces_comes_first(store):
    put_all(store, ["{a,b}.jsonl", "a.jsonl", "b.jsonl", "{0..1}/x.jsonl", "0/x.jsonl", "1/x.jsonl"])
    assert names_of(store, "data/{a,b}.jsonl") == names_of(store, "data/{a,b}.*") == ["{a,b}.jsonl"]
    assert names_of(store, "data/{0..1}") == names_of(store, "data/{0..1}/*.jsonl") == ["{0..1}/x.jsonl"]
    assert names_of(store, "data/{b,a}.jsonl") == ["b.jsonl", "a.jsonl"]
    assert names_of(store, "data/{1,0}/*.jsonl") == names_of(store, "data/{1,0}") == ["1/x.jsonl", "0/x.jsonl"]


def test_each_url_keeps_the_query(store):
    url = put_all(store, {"0.jsonl": b"0\n", "1.jsonl": b"1\n"})
    assert read_all(f"{url}/{{0..1}}.jsonl?sig=abc") == [0, 1]
    assert all(request.query == {"sig": "abc"} for request in store.server.requests)


@on("disk")
def test_braces_name_their_files_as_a_list_does(store):
    url = put_all(store, ["train.jsonl", "test.jsonl"])
    assert doubts_of(f"{url}/{{train,test}}.jsonl") == []
    with pytest.raises(ShardsError, match="named twice"):
        read_all(f"{url}/{{test,test}}.jsonl")


@pytest.mark.parametrize(
    "pattern",
    [
        "{0..99999999999999999999}/{0..9}",
        "{-99999999999..0..0}",
        "{a,{0..99999}{0..99999}}",
        "{x{0..1000000}}",
        "{a..z}" * 9,
        "{a,b}" * 40,
    ],
)
def test_too_many_paths_are_refused_before_they_are_made(tmp_path, pattern):
    with pytest.raises(ShardsError, match="more than 1,000,000 paths"):
        read_all(JsonLines(f"{tmp_path}/{pattern}.jsonl"))


def test_braces_nested_very_deeply_need_no_deep_recursion():
    assert expand_braces("{" * 2000 + "a" + "}" * 2000 + "{0..1}")[1].endswith("}1")
