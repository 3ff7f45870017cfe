"""Expand a family's template into the JSON of a diagram, with its matching rules."""

from collections.abc import Iterator, Mapping
from typing import Any

from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.sizes.parsing import collect_identifiers
from haibal_gui.importers.transformers.config_scope import ConfigScope
from haibal_gui.importers.transformers.families import Family
from haibal_gui.model.matching_rules import REPEAT_PLACEHOLDERS, MatchingRule
from haibal_gui.serialization import diagram_json

Json = dict[str, Any]

_NODE_KEYS = ("name", "type", "params", "inputs", "shares")
_CONTROL_KEYS = ("when", "for", "in", "let", "variables")
_REPEAT_INDEX = REPEAT_PLACEHOLDERS[0]


class TemplateExpander:
    """Expands the nodes of one family, and each subnet and variable that they use."""

    def __init__(self, family: Family, scope: ConfigScope) -> None:
        self._family, self._scope = family, scope
        self._subnets: dict[str, Json] = {}
        # Each variable's template and local names. Only those in use are evaluated.
        self._variables: dict[str, tuple[Any, Mapping[str, Any]]] = {
            name: (template, {}) for name, template in family.variables.items()
        }

    def build_diagram_data(self) -> Json:
        nodes = self._expand_graph(self._family.nodes)
        rules = [rule.to_json() for rule in self._iter_rules(nodes, (), "")]
        subnets = {
            name: subnet | {"nodes": _strip_rules(subnet["nodes"])}
            for name, subnet in self._subnets.items()
        }
        return {
            "format": diagram_json.FORMAT,
            "version": diagram_json.VERSION,
            "variables": self._evaluate_variables(nodes),
            "title": self._family.title,
            "description": self._family.description,
            **self._scope.fill_template({"weight_dtype": "${weight_dtype}"}, {}),
            "checkpoint": {"matching": rules},
            "subnets": subnets,
            "nodes": _strip_rules(nodes),
        }

    def _expand_graph(self, items: list[Json]) -> list[Json]:
        nodes: list[Json] = []
        self._expand_items(items, {}, nodes)
        return nodes

    def _expand_items(self, items: list[Json], outer: Mapping[str, Any], nodes: list[Json]) -> None:
        """Append the nodes of `items` to `nodes`. An item is a node or a group of items."""
        for item in items:
            for names in self._iter_bindings(item, outer):
                for name, template in item.get("variables", {}).items():
                    self._variables[self._scope.fill_template(name, names)] = template, names
                if "include" in item:
                    self._expand_items(self._family.fragments[item["include"]], names, nodes)
                elif "nodes" in item:
                    self._expand_items(item["nodes"], names, nodes)
                else:
                    nodes.append(self._expand_node(item, names, nodes[-1]["name"] if nodes else ""))

    def _iter_bindings(self, item: Json, outer: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
        """Yield the local names for each expansion of `item`, by its `when`, `for` and `let`."""
        evaluate = self._scope.evaluate_expression
        if "when" in item and not evaluate(item["when"], outer):
            return
        loop = [{item["for"]: x} for x in evaluate(item["in"], outer)] if "for" in item else [{}]
        for loop_names in loop:
            names = {**outer, **loop_names}
            for name, template in item.get("let", {}).items():
                names[name] = self._scope.fill_template(template, names)
            yield names

    def _expand_node(self, item: Json, names: Mapping[str, Any], previous: str) -> Json:
        template = {key: value for key, value in item.items() if key not in _CONTROL_KEYS}
        if item["type"] != "Input":
            template.setdefault("inputs", {"input": "${previous}"})
        node: Json = self._scope.fill_template(template, {**names, "previous": previous})
        subnet = self._family.subnets.get(node["type"])
        if subnet and node["type"] not in self._subnets:
            header = {key: value for key, value in subnet.items() if key != "nodes"}
            self._subnets[node["type"]] = self._scope.fill_template(header, {})
            self._subnets[node["type"]]["nodes"] = self._expand_graph(subnet["nodes"])
        return node

    def _evaluate_variables(self, nodes: list[Json]) -> Json:
        """Return the variables in use. One may refer only to those before it."""
        subnets = list(self._subnets.values())
        holders = [*nodes, *subnets, *(node for subnet in subnets for node in subnet["nodes"])]
        used_names = collect_identifiers([holder.get("params") for holder in holders])
        values = {}
        for name, (template, names) in reversed(self._variables.items()):
            if name in used_names:
                values[name] = self._scope.fill_template(template, names)
                if values[name] is None:
                    raise self._scope.create_value_error(f"{name} needs a value")
                used_names |= collect_identifiers(values[name])
        return dict(reversed(values.items()))

    def _iter_rules(self, nodes: list[Json], path: NodePath, prefix: str) -> Iterator[MatchingRule]:
        """Yield a rule for each layer with `keys`, which follow the `keys` of its instances."""
        for node in nodes:
            if node["type"] in self._subnets:
                inner_nodes = self._subnets[node["type"]]["nodes"]
                for index, keys in _iter_instance_prefixes(node):
                    inner_path = (*path, node["name"], *index)
                    yield from self._iter_rules(inner_nodes, inner_path, prefix + keys)
            elif "keys" in node:
                yield MatchingRule(
                    (*path, node["name"]),
                    prefix + node["keys"],
                    None if node.get("any_layout") else "pytorch",
                    node.get("form"),
                    node.get("modules"),
                )


def _iter_instance_prefixes(instance: Json) -> Iterator[tuple[NodePath, str]]:
    """Yield the repeat index and the key prefix for each set of rules of `instance`."""
    keys, indexes = instance.get("keys", ""), instance.get("indexes", {})
    if not indexes.get("first"):
        yield ((_REPEAT_INDEX,) if _REPEAT_INDEX in keys else ()), keys
        return
    # A rule's placeholder counts from 0, so repeats that start later in the file get a rule each.
    for index in indexes["range"]:
        segment = (index,) if len(indexes["range"]) > 1 else ()
        yield segment, keys.replace(_REPEAT_INDEX, str(indexes["first"] + index))


def _strip_rules(nodes: list[Json]) -> list[Json]:
    return [{key: node[key] for key in _NODE_KEYS if node.get(key)} for node in nodes]
