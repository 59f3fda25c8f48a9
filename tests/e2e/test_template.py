"""The template language, against Jinja in the environment that transformers sets up."""

import json

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

import random_templates
from probe import probe

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")


def render(sources, variables=None):
    inputs = [{"source": source, "variables": variables or {}} for source in sources]
    return probe("template", "-", inputs, program="chat-probe")


def jinja(source, variables):
    """The text, or None where it raises."""
    try:
        return _compile_jinja_template(source).render(**variables)
    except Exception:
        return None


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (random_templates.expression, 1000),
        (random_templates.statements, 300),
        (random_templates.spacing, 300),
    ],
)
def test_random_templates_render_or_raise_as_in_jinja(make, count):
    sources = [make(seed) for seed in range(count)]
    rendered = 0
    for source, ours in zip(sources, render(sources, random_templates.VARIABLES), strict=True):
        if "past 64 bits" not in ours.get("error", ""):
            assert ours.get("text") == jinja(source, random_templates.VARIABLES), (source, ours)
            rendered += "text" in ours
    assert rendered > 0.7 * count


CORNERS = r"""
{% for i in [1, 2] %}{{ n }}{% set n = i %}{{ n }}{% endfor %}{{ n }}
{% for i in [1] %}[{{ n }}]{% endfor %}{% set n = 9 %}{{ n }}
{% macro m() %}[{{ n }}]{% endmacro %}{{ m() }}{% if true %}{% set n = 9 %}{% endif %}{{ m() }}
{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(50) }}
{% for i in xs %}{% break %}{% else %}none finished{% endfor %}
{% for i in xs %}{% for j in [] %}{% else %}{% break %}{% endfor %}{{ i }}{% endfor %}
{{ {'a': {'b': 1}} }}{{ '}}' }}{{ "%}" }}{{ [[1, 2]].0.1 }}{{ 1, 2 }}{{ 0o17 + 0b11 }}
{{ d.items is callable }} {{ ms[0]['keys'] is defined }} {{ d.pop is defined }} {{ d.__class__ }}
{{ s.__len__ is defined }} {{ xs.append is defined }} {{ ms[0]._private is defined }}
{{ '<' + '<'|safe }} {{ '<' ~ '<'|safe }} {{ ['<'|safe] }} {{ ('<%s'|safe) % '<' }} {{ '<'|e|e }}
{{ 5e-324 }} {{ 1.7976931348623157e308 }} {{ 1e15 }} {{ 1e16 }}
{{ 0.0001 }} {{ -0.0 }} {{ 0.1 + 0.2 }}
{{ 2.5|round }} {{ 2.675|round(2) }} {{ 25|round(-1) }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 7.5 % -2 }}
{{ 'nan'|float }} {{ ['inf'|float]|tojson }} {{ 'inf'|int }} {{ '1_0'|int }} {{ '0b11'|int(0, 2) }}
{{ 18446744073709551615 > 18446744073709551614 }} {{ 9007199254740993 == 9007199254740992.0 }}
{{ ['\x00\x7f\xa0\u200b\U0001F600', '\é'] }} {{ '\x7f\U0001F600'|tojson(ensure_ascii=true) }}
{{ 'ǆ ﬁ ŉ ß'|upper }} {{ 'ǆa ﬁn'.title() }} {{ 'ΑΣ ΑΣΑ Σ'|lower }} {{ '\x1c\u2003a\x85'|trim }}
{{ ''.replace('', '-') }} {{ 'aé'.replace('', '-') }} {{ 'aé'.count('') }} {{ 'a'.find('', 2) }}
{{ {2: 0, 1.5: 0, true: 0, none: 0}|tojson }} {{ {'a': [1]}|tojson(indent='\t') }}
{{ z|selectattr('a')|list }} {{ u|items|list }} {{ u|length }} {{ 1 in u }} {{ u == v }} {{ [u] }}
{{ ([{'a': {'b': 1}}, {}]|selectattr('a.b')|first).a }}
{% set ns = namespace({'a': 1}, b=2) %}{% set ns.a, ns.b = ns.b, ns.a %}{{ ns }}
{% set big = {} %}{% set big = dict(range(40)|batch(2)) %}{{ big[38] }} {{ big[38.0] }} {{ big }}
""".strip().splitlines()

MISTAKES = r"""
{{ xs.append(1) }}
{{ d.update({}) }}
{% set d.b = 2 %}
{{ xs|select|length }}
{{ z[1:] }}
{{ u.a }}
{{ 'a' + z }}
{{ 1 / 0 }}
{{ range(100001) }}
{{ u|tojson }}
{{ s|trim(1, 2) }}
{% for a, b in [[1]] %}{% endfor %}
{% for a in z %}{% endfor %}
{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}
""".strip().splitlines()


def test_corners_of_the_language_render_as_in_jinja():
    for source, ours in zip(CORNERS, render(CORNERS, random_templates.VARIABLES), strict=True):
        assert ours == {"text": jinja(source, random_templates.VARIABLES)}, source


def test_what_raises_in_jinja_raises_with_its_line():
    sources = ["\n" + source for source in MISTAKES]
    for source, ours in zip(sources, render(sources, random_templates.VARIABLES), strict=True):
        assert jinja(source, random_templates.VARIABLES) is None, source
        assert ours["error"].startswith("line 2: "), source


def test_json_keeps_its_order_spacing_and_numbers_through_tojson():
    tool = '{"z":"<é\'>","a":1.0,"b":1,"c":1E2,"d":18446744073709551616,"e":-0,"z":"<é\'>&"}'
    source = "{{ tool|tojson }} {{ tool }}"
    line = f'{{"source": {json.dumps(source)}, "variables": {{"tool": {tool}}}}}\n'
    [ours] = probe("template", "-", line, program="chat-probe")
    assert ours["text"] == jinja(source, {"tool": json.loads(tool)})
    assert ours["text"].startswith('{"z": "<é\'>&", "a": 1.0, "b": 1, "c": 100.0, ')


def test_strftime_now_gives_the_local_time():
    source = "{{ strftime_now('%d %b %Y, %A %-d %H:%M é%z%%') }}"
    before, [ours], after = jinja(source, {}), render([source]), jinja(source, {})
    assert ours["text"] in (before, after)


UNLOADABLE = {
    "{% include 'x' %}": "the tag 'include' is not supported",
    "{% if false %}{{ x|wordwrap }}{% endif %}": "the filter 'wordwrap' is not supported",
    "{{ x.swapcase() }}": "the method 'swapcase' is not supported",
    "{{ x|nonesuch }}": "no filter or test 'nonesuch'",
    "{% if x %}": "expected endif for the block of line 3, but found the end",
    "{% for x in y %}{% endif %}": "expected endfor for the block of line 3, but found 'endif'",
    "{% endfor %}": "found 'endfor'",
    "{% break %}": "belong in a loop",
    "{{ 1 + }}": "expected an expression, but found '}}'",
    "{{ 'open }}\n\n": "a string is not closed",
    "{{ (1 }}\n\n": "a bracket in it is not closed",
    "{# open": "a comment is not closed",
    "{{ a ? b }}": "'?' has no meaning",
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}": "deep",
    "{% if x %}" * 5000: "deep",
}


def test_unsupported_syntax_is_reported_at_load_with_its_line():
    answers = render("{# one\r\ntwo -#}\n" + source for source in UNLOADABLE)
    for words, ours in zip(UNLOADABLE.values(), answers, strict=True):
        assert ours["error"].startswith("at load: line 3: ") and words in ours["error"]


def looped(start, step, end=""):
    loop = "{% for i in range(50000) %}{% set ns.v = " + step + " %}{% endfor %}"
    return "{% set ns = namespace(v=" + start + ") %}" + loop + end


UNBOUNDED = {
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}": "steps",
    "{% set s = 'a' * 100000 %}{% for a in range(99999) %}{{ 'b' in s }}{% endfor %}": "steps",
    "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}": "deep",
    "{% set ns = namespace() %}{% set ns.v = ns %}{{ ns }}": "deep",
    "{% for a in range(99999) %}{{ 'a' * 10 }}" + "x" * 1000 + "{% endfor %}": "writes too much",
    "{{ [0] * 9223372036854775807 }}": "memory",
    "{{ 2 ** 64 }}": "past 64 bits",
    looped("'a'", "ns.v ~ ns.v"): "memory",
    looped("[]", "[ns.v]", "{{ ns.v|tojson }}"): "deep",
    looped("[1]", "ns.v|reverse|select", "{{ ns.v|list }}"): "memory",
    looped("[1]", "ns.v|select", "{{ ns.v|list }}"): "deep",
}


def test_steps_depth_and_output_are_bounded():
    for (source, words), ours in zip(UNBOUNDED.items(), render(UNBOUNDED), strict=True):
        assert words in ours["error"], source


def test_adding_to_a_string_or_a_list_in_a_loop_is_not_quadratic():
    """Copying at every turn would need a hundred times the memory that the probe allows."""
    end = "{{ ns.v|length }}"
    sources = [looped("''", "ns.v ~ 'a' + 'b'", end), looped("[]", "ns.v + [i]", end)]
    assert render(sources) == [{"text": "100000"}, {"text": "50000"}]
