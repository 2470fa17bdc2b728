import { byId, make, say } from "../dom";
import type { Update } from "./worker";

export const PAGES = 64;
const PAGE_SIZE = 16;

/** The cache's pages as they lie in memory, with a dot for each token. */
export class PagePicture {
  readonly #pages = Array.from({ length: PAGES }, () =>
    make("div", ...Array.from({ length: PAGE_SIZE }, () => make("i"))),
  );

  constructor() {
    byId("pages").append(...this.#pages);
    this.show({ table: new Int32Array(), cached: 0, promptTokens: 0 });
  }

  show({ table, cached, promptTokens }: Pick<Update, "table" | "cached" | "promptTokens">): void {
    this.#pages.forEach((page, number) => {
      const place = table.indexOf(number);
      page.classList.toggle("held", place >= 0);
      [...page.children].forEach((slot, n) => {
        const token = place < 0 ? Infinity : place * PAGE_SIZE + n;
        slot.classList.toggle("theirs", token < Math.min(cached, promptTokens));
        slot.classList.toggle("ours", token >= promptTokens && token < cached);
      });
    });
    say({ "pages-note": `${Math.ceil(cached / PAGE_SIZE)} of ${PAGES} pages in use, each of ${PAGE_SIZE} tokens` });
  }
}
