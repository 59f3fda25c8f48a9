"""Seeded random Jinja templates. Expressions are mostly well typed, so that most of them render."""

import random
import re

VARIABLES = {
    "s": " Straße <b>İ 'x' ΟΔΟΣ\n",
    "t": "a,b,,c é\tdon't\r\n-end",
    "n": 3,
    "f": 2.5,
    "z": None,
    "xs": [3, 1, 2, 1],
    "ws": ["pear", "Fig", "fig", ""],
    "d": {"b": 1, "a": "<é'>", "C": [1.0, None, True], "items": {"k": 1e-7}, "update": 2},
    "ms": [
        {"role": "user", "content": "hi", "n": 2},
        {"role": "assistant", "content": None, "n": 1, "calls": [{"name": "f"}]},
        {"role": "User", "content": "so", "n": 2},
    ],
}

# In a rule, $name stands for anything of that kind. The first line of each kind needs no others.
EXPRESSIONS = {
    "str": r"""s; t; ''; 'a'; ' '; ','; "b" 'c'; 'é\n'; '\x41\u00e9\101\q'; "'\""; '12'; ' 1e1'
        $str + $str; $any ~ $any; $str * $small; $str[$slice]; $str[$small]; $any|string; $any|trim
        $str|upper; $str|lower; $str|title; $str|capitalize; $str|trim($str); $str|center($width)
        $str|replace($str, $str); $str|replace($str, $any, $small); $list|join($str); $list|join
        $str|indent; $str|indent($small, $bool, blank=$bool); $str|truncate(6, $bool, '.', $small)
        $json|tojson; $json|tojson(indent=$small); $json|tojson(true, sort_keys=$bool); $str|reverse
        d.a; ' 1.5 '
        $json|tojson(separators=(',', ':')); $str|e; ($str|safe + $str)|string ~ ''; $str|first
        $str.strip(); $str.lstrip($str); $str.rstrip($str); $str.upper(); $str.title(); $str|last
        $str.lower(); $str.capitalize(); $str.replace($str, $str); $str.join($words); $str.zfill(5)
        $str.ljust($width, '.'); $str.rjust($width); $str.center($width, '*'); ms|join(' ', 'role')
        $str.removeprefix($str); $str.removesuffix($str); '%s|%5d|%-6.2f|%r' % ($any,$int,$num,$str)
        '%(a)s%%' % d; '%03x %+d %e'|format($int, $num, $num); '{} {!r:>7}{{}}'.format($any, $str)
        '{1:*^7} {0:+06.1f} {k[b]:,}'.format($num, $str, k={'b': $int * 1000}); ms[$small].role""",
    "small": """0; 1; 2; -1; -2; 3""",
    "width": """0; 4; 7; 30""",
    "slice": """:; 1:; :-1; ::-1; 1:3; -2:; ::2
        $small:$small; $small:$small:$small; :$int; $int::-2""",
    "int": """n; 0; 1; 7; -3; 1_000; 0x1f; d.b; xs.0
        $int + $int; $int - $int; $int * $small; $int // $int; $int % $int; n ** 2; -$int; $int|abs
        $list|length; $str|count; $dict|length; $any|int; $str|int(5, 16); $ints|sum; $str|wordcount
        $str.find($str); $str.rfind($str, $small); $str.count($str); $ints.count($int); $ints|max
        $str.find($str, $small, $int); $ints.index(1); $ints|min; ms|sum('n', $int)
        $int|round(-1)""",
    "num": """f; 1.0; -0.5; 1e16; 1e-5; 0.1; 123456.789; n
        $int; $num + $num; $num * $num; $num / $num; $num // $num; $num % $num; f ** $small
        $any|float; $num|round; $num|round($small); $num|round(1, 'ceil'); $num|abs; +$num""",
    "bool": """true; False
        not $any; $any == $any; $any != $any; $num < $num <= $num; $str >= $str; $ints > $ints
        $str in $str; $any in $list; $str not in $dict; $any is $test; $any is not $test
        $int is odd; $int is even; $int is divisibleby 3; $num is gt $small; $any is in xs
        $str.startswith($str); $str.endswith(($str, $str)); $str.startswith($str, $small)
        $str.isdigit(); $str.isalpha(); $str.isspace(); $str.islower(); $any is sameas false""",
    "test": """defined; undefined; none; string; mapping; sequence; iterable; number; integer
        float; boolean; true; false; callable; lower; upper""",
    "ints": """xs; []; [1, 2,]
        [$int, $int]; $ints + $ints; $ints[$slice]; range($small)|list; $ints|select('odd')|list
        range($small, 9, $small)[$slice]|list; $ints|sort(reverse=$bool); $words|map('length')|list
        $ints|reject('<', $int)|list; ms|map(attribute='n')|list; $ints * $small""",
    "words": """ws; ['a', 'B']
        $str.split(); $str.split($str); $str.split(none, $small); $str.rsplit(',', $small)
        $str|list
        $str.rsplit(maxsplit=1); $str.splitlines($bool); $words|sort; $words|unique|list; $dict|list
        $words|sort(case_sensitive=true); $words|map('replace', 'i', $str)|list
        $words|select|list""",
    "list": """ms; (); (1,); (s, n)
        $ints; $words; [$any, $any]; $list|reverse|list; $dict|items|list; $dict|dictsort
        $dict.items(); $dict.keys(); $dict.values(); range($small, $width); $str.partition($str)
        $str.rpartition(','); $list|batch(2, $any)|list; $list|slice(3, $small)|list; $ints
        ms|selectattr('role', 'equalto', 'user')|list; ms|rejectattr('content')|list; $words
        ms|sort(attribute='n,role'); ms|map(attribute='calls.0.name', default=$str)|list
        ms|unique(attribute='role')|list; ms|selectattr('calls', 'defined')|list""",
    "dict": """d; {}; ms[0]
        {$str: $json, 'k': $json}; {$int: $str, 1.0: 0}; dict(d, k=$json); dict(**$dict)""",
    "json": """z; none
        $str; $num; $bool; $ints; $words; $dict; [$json, [], {}]""",
    "any": """u; a; b; z; d.missing; d.update; d['items']; d.C
        $json; $json; $list; $any and $any; $any or $any; $any if $any else $any; $any if $bool
        $any|default($any); $any|d($any, true); $dict.get($str); $dict.get('b', $any); $list|first
        $list|last; $list[$small]; $any.role; $any['n']; $words|max; ms|min(attribute='n'); ns.v""",
}

STATEMENTS = {
    "statement": r"""x; {{ a }}; {{ b }}; {{ ns.v }}; {{ n }}
        {{ $any }}; {{ $any }}; {% set $name = $any %}; {% set ns.v = $any %}; $block$block
        {% set a, b = $any, $any %}; {% set ns.v = ns.v ~ $str %}; {% set a, (b, n) = 1, 'xy' %}
        {% if $any %}$block{% endif %}
        {% if $bool %}$block{% elif $any %}$block{% else %}$block{% endif %}
        {% for $name in $list %}$turn$turn{% endfor %}
        {% for a in $any %}$turn{% else %}$block{% endfor %}
        {% for a in $ints if a != ns.v %}$turn{% set ns.v = a %}$turn{% else %}$block{% endfor %}
        {% for a, b in $dict|items %}$turn{% endfor %}; {% set $name %}$block{% endset %}
        {% for a in [[1, [2]], 3] recursive %}$descent$turn{% endfor %}
        {% set a | upper | trim %}$block{% endset %}; {% filter indent(2) %}$block{% endfilter %}
        {% with a = $any, b = a %}$block{% endwith %}; {% generation %}$block{% endgeneration %}
        {% macro m(a, b=a) %}$block{% endmacro %}$block{{ m($arguments) }}
        {% macro m(a=1) %}{{ varargs }}{{ kwargs }}$block{% endmacro %}{{ m($arguments)|length }}
        {% macro m() %}({{ caller($any) }}){% endmacro %}{% call(b) m() %}$block{% endcall %}
        {% set g = $ints|select %}{{ g|first }}{{ g|list }}{{ g|list }}{{ 1 if g }}
        {% set j = joiner($str) %}{% set c = cycler(1, 2) %}{{ j() ~ c.next() ~ j() ~ c.current }}
        {% set p = $str ~ 'x' %}{% set q = p ~ 'y' %}{{ p ~ 'z' ~ q ~ p }}; {{ u.x if $bool }}
        {% set p = xs + [0] %}{{ [p + [1], p + [2], p] }}
        {% if $bool %}{{ n|unknown }}{% endif %}""",
    "block": """x; {{ a }}
        $statement; $statement; $statement$statement""",
    "turn": """{{ loop.index }}; {{ loop.last }}; {{ loop.revindex0 }}; {{ loop.previtem }}; {{ a }}
        $block; $block; {{ loop.nextitem }}; {{ loop.cycle(1, 2) }}; {{ loop.changed(a) }}
        {% if $bool %}{% break %}{% endif %}; {% if loop.first %}{% continue %}{% endif %}
        {{ loop.length }}; {% set b %}x{% if $bool %}{% continue %}{% endif %}{% endset %}""",
    "descent": """{{ loop(a) if a is iterable else loop.depth }}""",
    "name": """a; b; n""",
    "arguments": """; 1; 1, 2; 1, 2, 3; b=4; 1, a=2; *xs[:2]; **{'a': 5}""",
}

RULES = {
    kind: [[rule.strip() for rule in line.split(";")] for line in text.splitlines()]
    for kind, text in (EXPRESSIONS | STATEMENTS).items()
}
BARE = {"slice", "test", *STATEMENTS}


def expand(rng, kind, depth):
    simple, *others = RULES[kind]
    nested = [rule for line in others for rule in line]
    rule = rng.choice(nested if nested and depth > 0 and rng.random() < 0.85 else simple)
    inner = depth - (kind not in ("json", "block", "turn"))
    text = re.sub(r"\$([a-z]+)", lambda found: expand(rng, found[1], inner), rule)
    # Leaving a few brackets out tests precedence.
    return text if kind in BARE or rng.random() < 0.1 else f"({text})"


def expression(seed):
    rng = random.Random(seed)
    kind = rng.choice(["str", "str", "str", "int", "num", "bool", "words", "list", "any"])
    return "{{ " + expand(rng, kind, rng.randint(1, 3)) + " }}"


def statements(seed):
    rng = random.Random(seed)
    body = "".join(expand(rng, "statement", rng.randint(1, 3)) for _ in range(2))
    return "{% set ns = namespace(v=1) %}" + body


def spacing(seed):
    """Tags of every kind, with every sign, among every kind of white space."""
    rng = random.Random(seed)

    def text():
        pieces = [" ", "  ", "\t", "\n", "\n", "\r\n", "\r", "\u00a0", "x", "}", "%"]
        return "".join(rng.choices(pieces, k=rng.randint(0, 3)))

    def tag(opening, inside, closing):
        left, right = rng.choices(["", "", "-", "+"], k=2)
        return f"{opening}{left} {inside} {right}{closing}{text()}"

    def part():
        return rng.choice(
            [
                tag("{{", "n", "}}").replace("+}}", "}}"),
                tag("{#", "{{ note\n", "#}"),
                tag("{%", "if n", "%}") + tag("{%", "endif", "%}"),
                tag("{%", "raw", "%}") + "{{ {% x" + text() + tag("{%", "endraw", "%}"),
            ]
        )

    return text() + "".join(part() for _ in range(rng.randint(1, 3)))
