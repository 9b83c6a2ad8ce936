// A model's Markdown as elements. Its HTML stays text, and nothing in it makes the browser fetch.

import { Copyable } from "../lib/controls.js";
import { html, useMemo } from "../lib/view.js";
import MarkdownIt from "../vendor/markdown-it.js";

const parser = new MarkdownIt({ html: false, linkify: true });
// Otherwise main.py and README.md would be links.
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false });

// Emphasis can nest without end, and drawing recurses. Deeper elements give only their text.
const DEEPEST = 32;
const PLAIN_TAGS = new Set(["p", "blockquote", "ul", "li", "em", "strong", "s", "thead", "tbody", "tr"]);
// The dialog's own title is an h2.
const HEADINGS = { h1: "h3", h2: "h4", h3: "h5", h4: "h6", h5: "h6", h6: "h6" };

export const Markdown = ({ text }) =>
  useMemo(() => html`<div class="markdown">${elements(parser.parse(text, {}))}</div>`, [text]);

/** The parser gives a flat list, in which one token opens an element and another closes it. */
function elements(tokens) {
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (token.nesting > 0) open.push({ token, children: [] });
    else if (token.nesting === 0) open.at(-1).children.push(leaf(token));
    else {
      const { token: opener, children } = open.pop();
      const siblings = open.at(-1).children;
      if (opener.hidden || open.length > DEEPEST) children.forEach((each) => siblings.push(each));
      else siblings.push(container(opener, children));
    }
  }
  return open[0].children;
}

function container(token, children) {
  const { tag } = token;
  if (PLAIN_TAGS.has(tag) || tag in HEADINGS) return html`<${HEADINGS[tag] ?? tag}>${children}<//>`;
  switch (tag) {
    case "ol":
      return html`<ol start=${token.attrGet("start") ?? 1}>${children}</ol>`;
    case "a":
      return link(token.attrGet("href"), children);
    case "table":
      return html`<div class="table" role="group" aria-label="Table" tabindex="0"><table>${children}</table></div>`;
    case "th":
    case "td":
      return html`<${tag} data-align=${token.attrGet("style")?.replace("text-align:", "")}>${children}<//>`;
    default:
      return children;
  }
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return elements(token.children);
    case "code_inline":
      return html`<code>${token.content}</code>`;
    case "fence":
    case "code_block":
      return html`<${Copyable} text=${token.content.replace(/\n$/, "")} label="the code" />`;
    case "softbreak":
    case "hardbreak":
      return html`<br />`;
    case "hr":
      return html`<hr />`;
    case "image":
      return link(token.attrGet("src"), `Image: ${token.content || "no description"}`);
    default:
      return token.content;
  }
}

/**
 * Only a web address is a link. It shows its host unless its words begin with just that: they may
 * name another, put one before an @, look like one, or turn the direction of what follows them.
 */
function link(address, words) {
  if (!/^https?:\/\//i.test(address) || !URL.canParse(address)) return words;
  const { href, host, origin } = new URL(address);
  const isOwnAddress = words.length === 1 && /^[!-~]+$/.test(words[0]) && `${words[0]}/`.startsWith(`${origin}/`);
  return html`<a href=${href} target="_blank" rel="noopener noreferrer">
    <bdi>${words}</bdi>${!isOwnAddress && html` <small>(${host})</small>`}
  </a>`;
}
