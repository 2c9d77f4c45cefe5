// The Markdown that models write, as elements. No text is ever parsed as HTML.

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

const INLINE = /(`[^`\n]+`|\*\*[^*\n]+\*\*|\*[^*\s][^*\n]*(?<=\S)\*)/;
const FENCE = /^(\s*)(`{3,}|~{3,})/;
const ITEM = /^\s*(?:[-*+]|(\d{1,9})[.)]) +/;

function inline(text) {
  return text.split(INLINE).map((piece, index) => {
    if (index % 2 === 0) return piece;
    if (piece.startsWith("`")) return element("code", piece.slice(1, -1));
    return piece.startsWith("**")
      ? element("strong", ...inline(piece.slice(2, -2)))
      : element("em", piece.slice(1, -1));
  });
}

function codeBlock(code) {
  const copy = element("button", "Copy");
  copy.hidden = !navigator.clipboard; // which plain HTTP has only on localhost
  copy.onclick = () => navigator.clipboard.writeText(code);
  return element("pre", element("code", code), copy);
}

function table(rows) {
  const cells = (row) => row.trim().replace(/^\||\|$/g, "").split("|");
  const tableRow = (row) => element("tr", ...cells(row).map((cell) => element("td", ...inline(cell.trim()))));
  return element("table", ...rows.filter((row) => !/^[\s|:-]+$/.test(row)).map(tableRow));
}

export function render(text) {
  const lines = text.split("\n");
  const blocks = [];
  let at = 0;
  const takeWhile = (test) => {
    const first = at;
    while (at < lines.length && test(lines[at])) at++;
    return lines.slice(first, at);
  };
  const isRow = (line) => line.startsWith("|");
  const isProse = (line) => line.trim() && !(FENCE.test(line) || ITEM.test(line) || isRow(line) || /^#+ /.test(line));

  while (at < lines.length) {
    const line = lines[at];
    const [, indent, fence] = line.match(FENCE) ?? [];
    if (fence) {
      at++;
      const code = takeWhile((each) => !each.trim().startsWith(fence));
      at++;
      blocks.push(codeBlock(code.map((each) => (each.startsWith(indent) ? each.slice(indent.length) : each)).join("\n")));
    } else if (ITEM.test(line)) {
      const start = line.match(ITEM)[1];
      const items = takeWhile((each) => ITEM.test(each) && !each.match(ITEM)[1] === !start);
      const list = element(start ? "ol" : "ul", ...items.map((each) => element("li", ...inline(each.replace(ITEM, "")))));
      blocks.push(Object.assign(list, start && { start }));
    } else if (isRow(line)) {
      blocks.push(table(takeWhile(isRow)));
    } else if (isProse(line)) {
      blocks.push(element("p", ...inline(takeWhile(isProse).join("\n"))));
    } else {
      at++;
      if (line.trim()) blocks.push(element(line.startsWith("###") ? "h4" : "h3", ...inline(line.replace(/^#+ /, ""))));
    }
  }
  return blocks;
}
