// What the scripts of all pages share. Text from the data goes in as text nodes only, never as markup.
"use strict";

function element(tag, properties = {}, ...children) {
  const { style = {}, attributes = {}, ...rest } = properties;
  const made = Object.assign(document.createElement(tag), rest);
  Object.assign(made.style, style);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

async function unpack(name) {
  const binary = atob(document.getElementById(`pack-${name}`).textContent), bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).text();
}

// A page in a frame tells the frame its height.
function reportHeight() {
  if (parent === window) return;
  const tell = () => parent.postMessage({ height: Math.ceil(document.documentElement.getBoundingClientRect().height) }, "*");
  new ResizeObserver(tell).observe(document.documentElement);
  addEventListener("message", event => event.source === parent && tell());
}
