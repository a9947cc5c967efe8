"""What autograd has recorded."""


def nodes_behind(tensor):
    """The nodes of the graph that leads to `tensor`."""
    seen, stack = set(), [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack.extend(following for following, _ in node.next_functions)
    return seen
