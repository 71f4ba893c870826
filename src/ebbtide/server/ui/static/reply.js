// Asks for one reply, and gathers its stream into a message.

import { streamChunks } from "./api.js";
import { requestFor } from "./settings.js";

/** Until its stream has ended it counts as stopped, which is how a reload finds it. */
export function newReply(model) {
  return { role: "assistant", content: "", details: { model, ending: "stopped" } };
}

/** The calls that can be answered: those of a reply that was cut short may be half written. */
export function wholeCalls(message) {
  const isWhole = ["stop", "tool_calls"].includes(message.details?.ending);
  return (isWhole && message.tool_calls) || [];
}

/** Fills `reply` in, and calls `onChange` as it grows. A failure goes into its details. */
export async function generate(earlier, reply, signal, onChange) {
  const { details } = reply;
  const body = {
    ...requestFor(details.model, earlier.map(asSent).filter((message) => message)),
    stream: true,
    stream_options: { include_usage: true },
    return_progress: true,
  };
  const start = performance.now();
  const seconds = () => (performance.now() - start) / 1000;
  try {
    for await (const chunk of streamChunks("v1/chat/completions", body, signal)) {
      details.progress = chunk.prompt_progress;
      if (chunk.usage) details.usage = chunk.usage;
      for (const { delta, finish_reason: ending } of chunk.choices) {
        details.firstTokenSeconds ??= seconds();
        details.seconds = seconds();
        details.ending = ending ?? details.ending;
        add(reply, delta);
      }
      onChange();
    }
  } catch (error) {
    if (!signal.aborted) details.error = error.message;
  }
}

function add(reply, delta) {
  reply.content += delta.content ?? "";
  if (delta.reasoning) reply.reasoning = (reply.reasoning ?? "") + delta.reasoning;
  for (const { index, id, function: part } of delta.tool_calls ?? []) {
    reply.tool_calls ??= [];
    reply.tool_calls[index] ??= { id, type: "function", function: { ...part, arguments: "" } };
    reply.tool_calls[index].function.arguments += part.arguments;
  }
}

function asSent(message) {
  const { details, tool_calls: _, ...sent } = message;
  if (wholeCalls(message).length) sent.tool_calls = message.tool_calls;
  return details && !sent.content && !sent.tool_calls && !sent.reasoning ? null : sent;
}
