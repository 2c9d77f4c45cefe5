// Each stage's busy share, from the server's metrics.

import { element } from "./markdown.js";

const BUSY = /^outrider:stage_busy_seconds_total\{.*stage="(\d+)".*\} (\S+)$/gm;
const MILLISECONDS = 1000;

export async function watchStages(panel) {
  let before;
  for (;;) {
    const now = document.hidden ? undefined : await read().catch(() => undefined);
    now?.busy.forEach((seconds, stage) => {
      const elapsed = before ? (now.at - before.at) / 1000 : 0;
      const share = elapsed ? Math.min(1, Math.max(0, seconds - before.busy[stage]) / elapsed) || 0 : 0;
      if (!panel.children[stage]) panel.append(element("label", `Stage ${stage}`, element("progress"), element("output")));
      panel.children[stage].querySelector("progress").value = share;
      panel.children[stage].querySelector("output").value = `${Math.round(100 * share)}%`;
    });
    before = now;
    await new Promise((resume) => setTimeout(resume, MILLISECONDS));
  }
}

async function read() {
  const text = await (await fetch("metrics")).text();
  return { at: performance.now(), busy: [...text.matchAll(BUSY)].map((found) => Number(found[2])) };
}
