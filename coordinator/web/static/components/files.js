// A run's files. A plain link could not send the token, so each is fetched and then saved.

import { fetchBlobUrl } from "../api.js";
import { createElement, createKeyedList, setText } from "../dom.js";
import { formatBytes } from "../format.js";
import { createCard, createEmptyState, createErrorNotice } from "./widgets.js";

const REVOKE_DELAY_MILLISECONDS = 10_000;

async function downloadFile({ path, url }) {
  const link = createElement("a", { href: await fetchBlobUrl(url), download: path.split("/").at(-1) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), REVOKE_DELAY_MILLISECONDS);
}

export function createFilesCard() {
  const [list, emptyState, errorNotice] = [
    createElement("ul.rows.listing"),
    createEmptyState("No files yet."),
    createErrorNotice(),
  ];
  const renderFiles = createKeyedList(
    list,
    (file) => file.path,
    (file) => {
      const size = createElement("small");
      const button = createElement(
        "button.link",
        { onclick: () => errorNotice.run(() => downloadFile(file)) },
        file.path,
      );
      return {
        node: createElement("li", button, size),
        update: (updatedFile) => setText(size, formatBytes(updatedFile.size)),
      };
    },
  );
  function update(files) {
    emptyState.hidden = files.length > 0;
    renderFiles(files);
  }
  return {
    node: createCard("files", "Files", createElement("div", list, emptyState, errorNotice.node)),
    update,
  };
}
