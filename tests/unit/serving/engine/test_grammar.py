from unittest.mock import Mock

from modelserver_serving.engine.grammar import GrammarCompiler
from modelserver_serving.engine.messages import Grammar


def count_compilations(*lookups):
    compiler = GrammarCompiler(Mock())
    compiler._compile = Mock()
    compiler.vocabulary = Mock()
    for grammar, scope in lookups:
        compiler.constraint(Grammar(grammar), scope)
    return compiler._compile.call_count


def test_compiled_grammar_is_reused_only_within_its_cache_scope():
    assert count_compilations(("g", "a"), ("g", "a")) == 1
    assert count_compilations(("g", "a"), ("g", "b")) == 2


def test_large_grammars_push_each_other_out_of_the_cache():
    first, second = "a" * 600_000, "b" * 600_000
    assert count_compilations((first, ""), (second, ""), (second, ""), (first, "")) == 3
