import { saveToken } from "../api.js";
import { createElement } from "../dom.js";
import { createCode } from "../components/widgets.js";

export function createLoginView(wasRefused, onToken) {
  const input = createElement("input", {
    id: "token",
    type: "password",
    required: true,
    autofocus: true,
    autocomplete: "off",
  });
  const node = createElement(
    "form.card.login",
    createElement("h1", "Sign in"),
    createElement("p", "If the cluster is yours, ", createCode("gradchord token"), " prints your token."),
    createElement("p", "If you are a member, paste your complete invite."),
    createElement("label", { htmlFor: "token" }, "Token or invite"),
    input,
    wasRefused && createElement("p.notice", { role: "alert" }, "That token or invite was not accepted."),
    createElement("button.primary", "Sign in"),
  );
  node.onsubmit = (event) => {
    event.preventDefault();
    saveToken(input.value);
    onToken();
  };
  return { node };
}
