"""A LangChain retrieval chain over a folder of Markdown, for `retrieval.py`. It prints JSON.

python langchain_chain.py URL FOLDER QUESTION...
"""

import json
import sys
from pathlib import Path

import cohere
from langchain_classic.chains import create_retrieval_chain
from langchain_classic.chains.combine_documents import create_stuff_documents_chain
from langchain_classic.retrievers import ContextualCompressionRetriever
from langchain_cohere import CohereRerank
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter

CHUNK_CHARACTERS = 400  # tables of numbers come to half a token a character, and MiniLM takes 256


def main():
    url, folder, *questions = sys.argv[1:]
    pages = sorted(Path(folder).glob("*.md"))
    splitter = RecursiveCharacterTextSplitter(chunk_size=CHUNK_CHARACTERS, chunk_overlap=0)
    chunks = splitter.create_documents(
        [page.read_text() for page in pages], [{"page": page.name} for page in pages]
    )
    openai = {"base_url": f"{url}/v1", "api_key": "none", "max_retries": 0}
    embeddings = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **openai)
    store = InMemoryVectorStore.from_documents(chunks, embeddings)
    client = cohere.ClientV2("none", base_url=url)
    retriever = ContextualCompressionRetriever(
        base_retriever=store.as_retriever(search_kwargs={"k": 20}),
        base_compressor=CohereRerank(client=client, model="reranker", top_n=3),
    )
    prompt = ChatPromptTemplate(
        [("human", "{context}\n\nAnswer from the text above, in one sentence: {input}")]
    )
    chat = ChatOpenAI(model="chat", temperature=0, max_tokens=48, **openai)
    chain = create_retrieval_chain(retriever, create_stuff_documents_chain(chat, prompt))
    answers = []
    for question in questions:
        result = chain.invoke({"input": question})
        found = [chunk.metadata["page"] for chunk in result["context"]]
        answers.append({"question": question, "pages": found, "answer": result["answer"]})
    print(json.dumps({"chunks": len(chunks), "answers": answers}))


if __name__ == "__main__":
    main()
