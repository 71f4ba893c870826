// Turns a model's Markdown into elements. HTML in it stays text, and no image is fetched.

import { copyButton, element } from "./dom.js";
import hljs from "./vendor/highlight.min.js";
import { Marked } from "./vendor/marked.esm.js";

const MOST_HIGHLIGHTED_CHARACTERS = 50_000; // longer code takes too long to colour as it streams

// Markdown would take the backslashes, stars and minus signs of a formula for its own, and show
// 2*3*4 as 234. So formulas are shown as they were written.
const FORMULA_BLOCK = /^ {0,3}(?:\\\[|\$\$) *\n([^`]{1,4000}?)\n *(?:\\\]|\$\$) *(?:\n|$)/;
const FORMULA = /^(?:\\\(.{1,500}?\\\)|\\\[.{1,500}?\\\]|(\$\$?)(?!\s)[^$`\n]{1,500}(?<!\s)\1(?!\d))/;
const OPERATOR = /^[A-Za-z\d)](\*\*?)[A-Za-z\d(]/;

const formulaBlocks = {
  name: "formulaBlock",
  level: "block",
  start: (text) => /\n {0,3}(\\\[|\$\$) *\n/.exec(text.split("\n\n", 1)[0])?.index,
  tokenizer(text) {
    const [raw, formula] = FORMULA_BLOCK.exec(text) ?? [];
    return raw && { type: "code", raw, text: formula, lang: "latex" };
  },
};
const formulas = {
  name: "formula",
  level: "inline",
  start: (text) => text.indexOf("$"),
  tokenizer(text, earlier) {
    const before = earlier.at(-1)?.raw.at(-1) ?? " ";
    const raw = FORMULA.exec(text)?.[0] ?? OPERATOR.exec(before + text.slice(0, 3))?.[1];
    return raw && { type: "escape", raw, text: raw };
  },
};

const parser = new Marked({
  breaks: true,
  extensions: [formulaBlocks, formulas],
  // Undefined leaves it as text, and false to the library. One tilde means "about" or "to".
  tokenizer: {
    html: () => undefined,
    tag: () => undefined,
    del: (text) => (text.startsWith("~~") ? false : undefined),
  },
  walkTokens(token) {
    if (token.type === "image") token.type = "link";
  },
  renderer: { checkbox: ({ checked }) => (checked ? "☑ " : "☐ ") },
});

const TEXT_TAGS = "p br hr h1 h2 h3 h4 h5 h6 strong em del a blockquote ul ol li pre code";
const TABLE_TAGS = "table thead tbody tr th td";
const COMMON = { RETURN_DOM_FRAGMENT: true, ALLOW_DATA_ATTR: false, ALLOW_ARIA_ATTR: false };
const PROSE = {
  ...COMMON,
  ALLOWED_TAGS: `${TEXT_TAGS} ${TABLE_TAGS}`.split(" "),
  ALLOWED_ATTR: ["href", "start", "align", "class"],
  ADD_URI_SAFE_ATTR: ["start", "align"],
  ALLOWED_URI_REGEXP: /^(https?|mailto):/i,
};
const COLOURS = { ...COMMON, ALLOWED_TAGS: ["span"], ALLOWED_ATTR: ["class"] };

export function renderMarkdown(text) {
  let fragment;
  try {
    fragment = DOMPurify.sanitize(parser.parse(text), PROSE);
  } catch {
    return element("p", { className: "plain" }, text); // nested too deeply for the parser
  }
  for (const link of fragment.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const code of fragment.querySelectorAll("pre > code")) {
    const language = code.className.replace("language-", "");
    code.parentElement.replaceWith(codeBlock(code.textContent, language));
  }
  return fragment;
}

export function codeBlock(text, language, title = language) {
  const code = element("code", {}, text);
  if (hljs.getLanguage(language) && text.length <= MOST_HIGHLIGHTED_CHARACTERS) {
    code.replaceChildren(DOMPurify.sanitize(hljs.highlight(text, { language }).value, COLOURS));
  }
  const caption = element("figcaption", {}, element("span", {}, title), copyButton(() => text));
  return element("figure", { className: "code" }, caption, element("pre", { tabIndex: 0 }, code));
}
