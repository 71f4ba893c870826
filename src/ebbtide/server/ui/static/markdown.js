// Turns a model's Markdown into elements. HTML in it stays text, and no image is fetched.

import { copyButton, element } from "./dom.js";
import hljs from "./vendor/highlight.min.js";
import { Marked } from "./vendor/marked.esm.js";

const MOST_HIGHLIGHTED_CHARACTERS = 50_000; // longer code takes too long to colour as it streams

const parser = new Marked({
  tokenizer: { html: () => undefined, tag: () => undefined },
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
