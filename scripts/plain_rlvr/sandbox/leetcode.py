"""The names that LeetCode gives a program without an import, such as `List`, `inf` and `heappop`."""

# Where two modules export a name, the later one wins: `Counter` is that of collections, and not that of typing.
_MODULES = "typing string re datetime collections heapq bisect copy math random statistics itertools functools"
_MODULES += " operator io sys json"

PRELUDE = "".join(f"from {module} import *\n" for module in _MODULES.split())
PRELUDE += f"""
import {", ".join(_MODULES.split())}

class ListNode:
    def __init__(self, val=0, next=None):
        self.val, self.next = val, next

class TreeNode:
    def __init__(self, val=0, left=None, right=None):
        self.val, self.left, self.right = val, left, right
"""
