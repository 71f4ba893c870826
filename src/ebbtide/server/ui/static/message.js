// Shows one message of a conversation.

import { button, copyButton, element, formatCount, formatSeconds } from "./dom.js";
import { codeBlock, renderMarkdown } from "./markdown.js";
import { wholeCalls } from "./reply.js";

const ENDINGS = {
  stopped: "Stopped",
  abort: "Stopped by the server",
  length: "Cut off at the length limit",
};

export function partsOf({ content }) {
  const parts = Array.isArray(content) ? content : [{ text: content }];
  return {
    text: parts.map((part) => part.text ?? "").join(""),
    images: parts.filter((part) => part.image_url).map((part) => part.image_url.url),
  };
}

/** A user's message or a tool's result. `onEdit` is given for the last that the user wrote. */
export function inputView(message, onEdit) {
  const { text, images } = partsOf(message);
  const isTool = message.role === "tool";
  const bubble = element(
    "div",
    { className: "bubble" },
    ...images.map((src) => element("img", { src, alt: "Attached image" })),
    text && element("p", { className: "plain", dir: "auto" }, text),
  );
  return element(
    "li",
    { className: message.role, ariaLabel: isTool ? "Tool result" : "You" },
    isTool ? codeBlock(text, "json", "Tool result") : bubble,
    onEdit && element("footer", {}, button("Edit", onEdit)),
  );
}

/** It is updated in place, so that its thinking stays open or folded while the reply streams. */
export class ReplyView {
  #reply;
  #shown = {};
  #thoughts = element("div", { className: "prose", dir: "auto" });
  #thinking = element("details", {}, element("summary", {}, "Thinking"), this.#thoughts);
  #content = element("div", { className: "prose content", dir: "auto" });
  #calls = element("div");
  #footer = element("footer");

  constructor(reply) {
    this.#reply = reply;
    const parts = [this.#thinking, this.#content, this.#calls, this.#footer];
    this.node = element("li", { className: "assistant", ariaLabel: "Reply" }, ...parts);
  }

  showStreaming() {
    this.#showText();
    this.node.ariaBusy = true;
    const { progress, seconds } = this.#reply.details;
    if (progress) {
      const { processed: value, total: max } = progress;
      const text = `Reading the prompt: ${formatCount(value)} of ${formatCount(max)} tokens`;
      const bar = element("progress", { max, value, ariaLabel: "Prompt" });
      this.#footer.replaceChildren(bar, text);
    } else {
      this.#footer.replaceChildren(seconds === undefined ? "Waiting for the model…" : "Writing…");
    }
  }

  /** `actions` has `onRetry` and `onResults`, for the last reply of a conversation. */
  showEnded(actions) {
    const reply = this.#reply;
    this.#showText();
    this.node.ariaBusy = false;
    const { error } = reply.details;
    if (actions && wholeCalls(reply).length) {
      this.#calls.append(resultsForm(reply.tool_calls, actions.onResults));
    }
    if (error) this.#footer.before(element("p", { className: "error", role: "alert" }, error));
    this.#footer.replaceChildren(element("span", { className: "facts" }, factsOf(reply.details)));
    if (reply.content) this.#footer.append(copyButton(() => reply.content));
    if (actions) this.#footer.append(button("Retry", actions.onRetry));
  }

  #showText() {
    const { reasoning = "", content, tool_calls: calls = [] } = this.#reply;
    this.#thinking.hidden = !reasoning;
    if (reasoning !== this.#shown.reasoning) {
      this.#thoughts.replaceChildren(renderMarkdown(reasoning));
    }
    if (content !== this.#shown.content) this.#content.replaceChildren(renderMarkdown(content));
    this.#shown = { reasoning, content };
    const blocks = calls.map(({ function: call }) =>
      codeBlock(call.arguments, "json", `Tool call: ${call.name}`),
    );
    this.#calls.replaceChildren(...blocks);
  }
}

function factsOf({ model, ending, error, usage, firstTokenSeconds, seconds }) {
  const facts = [!error && ENDINGS[ending], model];
  if (usage) {
    const { completion_tokens: written, prompt_tokens: read } = usage;
    const cached = usage.prompt_tokens_details?.cached_tokens ?? 0;
    const speed = (written - 1) / (seconds - firstTokenSeconds);
    facts.push(
      `${formatCount(written)} tokens` + (Number.isFinite(speed) ? `, ${speed.toFixed(1)}/s` : ""),
      `first after ${formatSeconds(firstTokenSeconds)}`,
      `${formatCount(cached)} of ${formatCount(read)} prompt tokens cached`,
    );
  }
  return facts.filter((fact) => fact).join(" · ");
}

/** The page runs no tool. The user types what each call returned. */
function resultsForm(calls, onResults) {
  const fields = calls.map(() => element("textarea", { rows: 2 }));
  const labels = calls.map((call, index) =>
    element("label", {}, `Result of ${call.function.name}`, fields[index]),
  );
  const onsubmit = (event) => {
    event.preventDefault();
    onResults(
      calls.map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: fields[index].value })),
    );
  };
  const send = element("button", { className: "primary" }, "Send the results");
  return element("form", { className: "results", onsubmit }, ...labels, send);
}
