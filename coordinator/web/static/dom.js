// Names and log lines are untrusted, so strings only ever become text nodes.

/** `createElement("a.button.primary", { href }, "Compare")`. The properties are optional. */
export function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (name === "role" || name.includes("-")) node.setAttribute(name, value);
    else node[name] = value;
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

/** Skips unchanged text, because rewriting it would clear the user's selection. */
export function setText(node, text) {
  if (node.textContent !== String(text)) node.textContent = text;
}

/**
 * Returns a function that renders a list of items in `parent`. An item keeps its node across calls, which
 * preserves focus and clicks in progress. `createRow(item)` returns `{ node, update(item, index) }`.
 */
export function createKeyedList(parent, getKey, createRow) {
  let rows = new Map();
  return (items) => {
    const focused = document.activeElement;
    const nextRows = new Map(items.map((item) => [getKey(item), rows.get(getKey(item)) ?? createRow(item)]));
    for (const [key, row] of rows) if (!nextRows.has(key)) row.node.remove();
    let nextNode = parent.firstChild;
    for (const { node } of nextRows.values()) {
      if (node === nextNode) nextNode = nextNode.nextSibling;
      else parent.insertBefore(node, nextNode);
    }
    items.forEach((item, index) => nextRows.get(getKey(item)).update?.(item, index));
    rows = nextRows;
    if (focused !== document.activeElement && parent.contains(focused))
      focused.focus({ preventScroll: true });
  };
}
