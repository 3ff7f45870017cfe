import random

from haibal_gui.core.unique_names import UniqueNameGenerator


def generate_names(generator, *preferred_names):
    return [generator.generate_name(name) for name in preferred_names]


def test_collisions_get_the_next_free_index():
    generator = UniqueNameGenerator({"a"}, {"a_2"})
    assert generate_names(generator, "b", "a", "a", "b") == ["b", "a_1", "a_3", "b_1"]
    assert generator.generate_name("a_1", stem="a") == "a_4"


def test_first_index_separator_and_case_folding():
    generator = UniqueNameGenerator(first_index=2, separator="", ignore_case=True)
    assert generate_names(generator, "T", "T", "t") == ["T", "T2", "t3"]


def test_reserved_containers_are_queried_live():
    reserved = set()
    generator = UniqueNameGenerator(reserved)
    reserved.add("a")
    assert generator.generate_name("a") == "a_1"
    assert "a_1" in generator and not generator.is_reserved("a_1")


def test_random_requests_never_repeat_or_return_a_reserved_name():
    rng, pool = random.Random(0), ["a", "a_1", "a_2", "a_1_1", "b"]
    for _ in range(50):
        reserved = set(rng.sample(pool, 2))
        names = generate_names(UniqueNameGenerator(reserved), *rng.choices(pool, k=30))
        assert len(set(names) - reserved) == 30
